"""The installation's record of run keys and draws. It outlives every workspace."""

import hashlib
import json
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dpmerge_core import database
from dpmerge_core.accounting import figures
from dpmerge_core.accounting.figures import Figure, or_infinity
from dpmerge_core.ledger import books
from dpmerge_core.merge import own_figure
from dpmerge_core.portfolio import ties
from dpmerge_core.portfolio.certified import KEYED
from dpmerge_core.portfolio.values import Model, Portfolio
from dpmerge_core.steps import Run, is_prefix, union


@dataclass(frozen=True)
class Draw:
    fingerprint: str
    # Only the first draw among a set of steps is covered by the lottery's ε.
    first: bool


def fingerprint_of(model: Model) -> str:
    assert model.checkpoint
    return model.checkpoint.fingerprint


def request_id(method: str, models: Sequence[Model], weights: Sequence[float]) -> str:
    """The same for the same tensors and weights, whatever their names and order."""
    pairs = sorted((fingerprint_of(m), f"{w:.9e}") for m, w in zip(models, weights, strict=True))
    return hashlib.sha256(
        json.dumps([method if len(pairs) > 1 else "", pairs]).encode()
    ).hexdigest()


@contextmanager
def opened() -> Iterator["Registry"]:
    with database.transaction() as db:
        yield Registry(db)


class Registry:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        self._keys: dict[Portfolio, dict[str, str]] = {}

    def _known_keys(self, portfolio: Portfolio) -> dict[str, dict[str, int]]:
        """For each run, the stored keys that a fingerprint ties it to, and for how many steps."""
        known: dict[str, dict[str, int]] = {}
        for place in _places(portfolio):
            run, keys = place.run, known.setdefault(place.run.key, {})
            for key in ties.keys_at(self.db, place):
                keys[key] = max(keys.get(key, 0), run.length)
        return known

    def run_keys(self, portfolio: Portfolio) -> dict[str, str]:
        """A lasting random key for each run that has, or leads to, a checkpoint."""
        if portfolio not in self._keys:
            lengths = {
                run.key: run.length
                for run in union(m.steps for m in portfolio.models if m.checkpoint)
            }
            known = self._known_keys(portfolio)
            keys = {run: run.removeprefix(KEYED) for run in known if run.startswith(KEYED)}
            for run, tied in known.items():
                if run.startswith(KEYED):
                    continue
                # Runs that are separate here stay separate, whatever an earlier table said.
                free = [
                    k
                    for k in tied
                    if k not in keys.values() and ties.continues(self.db, k, tied[k], lengths[run])
                ]
                # A key that was charged comes first: under any other, its steps would pay again.
                ranked = [(bool(self._revealed(k)), tied[k], k) for k in free]
                keys[run] = max(ranked)[-1] if ranked else secrets.token_hex(16)
            self._keys[portfolio] = keys
        return self._keys[portfolio]

    def _revealed(self, key: str) -> list[Run]:
        datasets = books.read(self.db).datasets.values()
        return [run for dataset in datasets for run, _ in dataset.revealed.get(key, ())]

    def keep_keys(self, portfolio: Portfolio) -> None:
        keys = self.run_keys(portfolio)
        for place in _places(portfolio):
            key = place.run.key
            ties.keep(self.db, place, keys[key], certified=key.startswith(KEYED))

    def stored_draw(self, request: str) -> Draw | None:
        row = self.db.execute(
            "SELECT drawn, first FROM draws WHERE request = ?", (request,)
        ).fetchone()
        return Draw(row[0], bool(row[1])) if row else None

    def _keys_of(self, portfolio: Portfolio, models: Sequence[Model]) -> set[str]:
        """Every key that any of these models' steps have had."""
        runs = {run.key for model in models for run in model.steps}
        keys = {run.removeprefix(KEYED) for run in runs if run.startswith(KEYED)}
        holders = {fingerprint_of(m) for m in portfolio.with_ancestors([*models]) if m.checkpoint}
        for place in _places(portfolio):
            if place.run.key in runs and place.position != ties.UNORDERED:
                holders.add(place.fingerprint)
        keys = keys.union(*(ties.keys_in(self.db, fingerprint) for fingerprint in holders))
        return ties.with_relatives(self.db, keys)

    def drawn_among(self, portfolio: Portfolio, models: Sequence[Model]) -> bool:
        """Whether an earlier draw involved any of these models' steps."""
        return any(
            self.db.execute("SELECT 1 FROM draw_runs WHERE run_key = ?", (key,)).fetchone()
            for key in self._keys_of(portfolio, models)
        )

    def draw(self, portfolio: Portfolio, models: Sequence[Model], chances: Sequence[float]) -> Draw:
        request = request_id("rs", models, chances)
        if stored := self.stored_draw(request):
            return stored
        self.keep_keys(portfolio)
        drawn = secrets.SystemRandom().choices(models, chances)[0]
        draw = Draw(fingerprint_of(drawn), not self.drawn_among(portfolio, models))
        self.db.execute(
            "INSERT INTO draws VALUES (?, ?, ?, ?)",
            (request, draw.fingerprint, draw.first, database.now()),
        )
        self.db.executemany(
            "INSERT INTO draw_runs VALUES (?, ?)",
            [(request, key) for key in self._keys_of(portfolio, models)],
        )
        return draw

    def released(self, portfolio: Portfolio, other_than: str) -> list[Model]:
        """The portfolio's models that other exports have revealed."""
        query = "SELECT 1 FROM releases WHERE fingerprint = ? AND request != ?"
        loaded = (model for model in portfolio.models if model.checkpoint)
        return [
            m for m in loaded if self.db.execute(query, (fingerprint_of(m), other_than)).fetchone()
        ]

    def record(self, request: str, fingerprint: str) -> None:
        self.db.execute("INSERT OR IGNORE INTO releases VALUES (?, ?)", (fingerprint, request))

    def keep_epsilon(self, fingerprint: str, at: Callable[[float], Figure], delta: float) -> None:
        """At the export's δ, where it is finite, and at the usual one. The larger figure stays."""
        self.db.executemany(
            "INSERT INTO epsilons VALUES (?, ?, ?) ON CONFLICT (fingerprint, delta) "
            "DO UPDATE SET epsilon = max(epsilon, excluded.epsilon)",
            [
                (fingerprint, one, or_infinity(at(one).epsilon))
                for one in {delta, figures.DEFAULT_DELTA}
            ],
        )

    def costlier_before(self, model: Model) -> tuple[float, float] | None:
        """A larger (ε, δ) that these very weights had in an earlier export, if any."""
        query = "SELECT epsilon, delta FROM epsilons WHERE fingerprint = ? ORDER BY epsilon"
        for before, delta in self.db.execute(query, (fingerprint_of(model),)).fetchall():
            if or_infinity(own_figure(model, delta).epsilon) < 0.99 * before:
                return before, delta
        return None

    def _seeds(self, portfolio: Portfolio, models: Sequence[Model]) -> list[tuple[Model, str, str]]:
        """Each (model, seed digest, run key) of these models' runs and their ancestors'."""
        keys, runs = self.run_keys(portfolio), {run.key for model in models for run in model.steps}
        owners = ((m, m.run.key) for m in portfolio.models if m.run and m.run.key in runs)
        return [(m, digest, keys[run]) for m, run in owners for digest in m.seed_digests()]

    def keep_seeds(self, portfolio: Portfolio, revealed: Sequence[Model], dataset: str) -> None:
        rows = [(d, dataset, key, _called(m)) for m, d, key in self._seeds(portfolio, revealed)]
        self.db.executemany("INSERT OR IGNORE INTO seeds VALUES (?, ?, ?, ?)", rows)

    def reusing_seeds(
        self, portfolio: Portfolio, models: Sequence[Model], dataset: str
    ) -> dict[Model, bool]:
        """Those whose seed a revealed run had, from this dataset or among their ancestors.

        True where the tables say that it is the same run, though no checkpoint shows it.
        """
        keys = self.run_keys(portfolio)
        ours = {keys[run.key] for model in models for run in model.steps}
        former = self._former_keys(portfolio, models)
        found: dict[Model, bool] = {}
        query = "SELECT dataset, run_key, called FROM seeds WHERE digest = ? AND run_key != ?"
        for model, digest, key in self._seeds(portfolio, models):
            for where, other, called in self.db.execute(query, (digest, key)).fetchall():
                if other in ours or (where == dataset and other not in former.get(key, ())):
                    same = bool(called) and called == _called(model) and other not in ours
                    same = same and all(_one_history(model.run, r) for r in self._revealed(other))
                    found[model] = found.get(model, True) and same
        return found

    def _former_keys(self, portfolio: Portfolio, models: Sequence[Model]) -> dict[str, set[str]]:
        """Each run's other keys, as from before a corrected step count, where a checkpoint shows
        that these steps and the revealed ones are on one line."""
        keys = self.run_keys(portfolio)
        lengths = {run.key: run.length for run in union(model.steps for model in models)}
        found: dict[str, set[str]] = {}
        for model in portfolio.models:
            if model.checkpoint and (run := model.run) and run.key in lengths:
                found.setdefault(keys[run.key], set()).update(
                    key
                    for key, tied in ties.last_keys(self.db, fingerprint_of(model))
                    if lengths[run.key] <= run.length
                    or all(revealed.length <= tied for revealed in self._revealed(key))
                )
        return found


def _called(model: Model) -> str:
    """A run_id, or the name of a row with no file. A file's name is reused too often to count."""
    assert model.run
    return model.run.key if "run_id" in model.fields or not model.file else ""


def _one_history(ours: Run | None, revealed: Run) -> bool:
    assert ours
    return is_prefix(ours.phases, revealed.phases) or is_prefix(revealed.phases, ours.phases)


def _places(portfolio: Portfolio) -> Iterator[ties.Place]:
    for model in portfolio.models:
        if model.checkpoint:
            yield from ties.places(fingerprint_of(model), model.steps, model.inherited)
