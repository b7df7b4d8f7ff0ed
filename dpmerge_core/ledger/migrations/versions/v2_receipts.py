"""Receipts take the place of ties. Draws, seeds and released weights become facts.

A tie was a table's claim, and may be wrong. Here it only says which of an entry's own checkpoints
gets the receipt for steps that the entry paid for, so it can never make a payment count twice.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision, down_revision = "2", "1"

Json = dict[str, Any]


def upgrade() -> None:
    facts = op.create_table(
        "facts",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("body", sa.Text, nullable=False),
    )
    revealed = list(_revealed_runs())
    found = [*_draws(), *_weights(), *_seeds(revealed), *_credits(revealed)]
    op.bulk_insert(facts, [{"body": body} for body in dict.fromkeys(map(json.dumps, found))])
    for table in ("ties", "borrowed_keys", "draws", "draw_runs", "releases", "epsilons", "seeds"):
        op.drop_table(table)
    if op.get_bind().dialect.name == "sqlite":
        # The first release reads this, and then leaves the file alone.
        op.execute("PRAGMA user_version = 2")


def _rows(query: str) -> list[Any]:
    return list(op.get_bind().execute(sa.text(query)))


def _size(run: Json) -> int:
    return run["steps"][1] if "steps" in run else 1


def _name_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def _revealed_runs() -> Iterator[tuple[int, Json, Json, str | None]]:
    """Each export's number and body, a run that it revealed, and the checkpoint that ends it."""
    ends = set(
        map(tuple, _rows("SELECT fingerprint, run_key, steps FROM ties WHERE position = 'last'"))
    )
    for number, text in _rows("SELECT number, body FROM entries ORDER BY number"):
        if (body := json.loads(text))["kind"] == "export":
            for run in body["revealed"]:
                end = run["key"], run.get("steps", [0, 0])[1]
                holders = (one for one in body["fingerprints"] if (one, *end) in ends)
                yield number, body, run, next(holders, None)


def _draws() -> Iterator[Json]:
    inputs: dict[str, set[str]] = defaultdict(set)
    for request, *names in _rows(
        "SELECT request, run_key, fingerprint FROM draw_runs LEFT JOIN ties USING (run_key)"
    ):
        inputs[request].update(filter(None, names))
    for request, drawn, first, time in _rows("SELECT request, drawn, first, created FROM draws"):
        yield {
            "kind": "draw", "time": time, "request": request, "drawn": drawn,
            "inputs": sorted(inputs[request]), "first": bool(first),
        }  # fmt: skip


def _weights() -> Iterator[Json]:
    for fingerprint, request in _rows("SELECT fingerprint, request FROM releases"):
        yield {"kind": "released", "fingerprint": fingerprint, "request": request}
    for fingerprint, delta, epsilon in _rows("SELECT fingerprint, delta, epsilon FROM epsilons"):
        stated = "inf" if epsilon == float("inf") else epsilon
        yield {"kind": "epsilon", "fingerprint": fingerprint, "delta": delta, "epsilon": stated}


def _seeds(revealed: list[tuple[int, Json, Json, str | None]]) -> Iterator[Json]:
    seeds = defaultdict(list)
    for key, *seed in _rows("SELECT run_key, digest, called FROM seeds"):
        seeds[key].append(seed)
    for _, body, run, holder in revealed:
        for digest, called in seeds[run["key"]]:
            yield {
                "kind": "seed", "digest": digest, "dataset": _name_key(body["dataset"]), "run": run,
                "checkpoint": holder, "origin": f"{holder}:0" if holder else run["key"],
                "declared_run_id": called or None,
                "recorded": bool(re.match("run:recorded-[0-9a-f]{16}( |$)", called)),
            }  # fmt: skip


def _credits(revealed: list[tuple[int, Json, Json, str | None]]) -> Iterator[Json]:
    longest: Counter[tuple[str, str]] = Counter()
    holders: dict[tuple[str, str], set[str]] = defaultdict(set)
    keyed = []
    for number, body, run, holder in revealed:
        at, outcomes = (_name_key(body["dataset"]), run["key"]), body["charge"]["outcomes"]
        charged = (one for runs in outcomes for one in runs if one["key"] == run["key"])
        paid = min(max(map(_size, charged), default=0), _size(run))
        if len(outcomes) > 1 or run.get("shuffled"):
            # Such a charge can list steps besides those that the entry revealed.
            paid = max(min(paid, _size(run) - longest[at]), 0)
        longest[at] = max(longest[at], _size(run))
        holders[at].update(filter(None, [holder]))
        credit = {"kind": "credit", "entry": number, "dataset": body["dataset"]}
        if paid and holder:
            parts = body["charge"]["parts"].get(run["key"], [])
            receipt = {"holder": holder, "run": _last(run, paid), "start": _size(run) - paid}
            yield credit | {"receipt": receipt | {"parts": parts}}
        if paid == _size(run):
            keyed.append((at, credit | {"receipt": {"holder": run["key"], "run": run}}))
    # A key that stood for two checkpoints may have stood for two runs.
    yield from (credit for at, credit in keyed if len(holders[at]) < 2)


def _last(run: Json, steps: int) -> Json:
    if "phases" not in run:
        return run
    phases, left = list[Any](), steps
    for sigma, rate, count in reversed(run["phases"]):
        if left > 0:
            phases.append([sigma, rate, min(count, left)])
        left -= count
    return run | {"steps": [0, steps], "phases": phases[::-1]}
