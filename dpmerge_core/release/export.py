"""Writes the export: public/ ships with the model, and internal/ stays with the team."""

import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dpmerge_core import database, steps, storage
from dpmerge_core import merge as merging
from dpmerge_core.accounting.figures import Figure, json_epsilon
from dpmerge_core.evaluation import Evaluation
from dpmerge_core.ledger.books import UNNAMED
from dpmerge_core.messages import InputError, Notice, Refused, round_up, show_epsilon
from dpmerge_core.portfolio import ties
from dpmerge_core.portfolio.validation import Validation
from dpmerge_core.release import card, certificate, registry, spending
from dpmerge_core.release.certificate import Statement
from dpmerge_core.release.history import is_lottery
from dpmerge_core.release.plan import Plan, plan_export
from dpmerge_core.release.weights import write_weights

RECORD_VERSION = 1


@dataclass(frozen=True)
class Release:
    folder: Path
    certified: Figure
    released_model: Figure  # the ε of the file itself, which differs from `certified` under RS
    drawn: str | None
    warnings: tuple[Notice, ...]
    entry: int  # in the ledger
    dataset: str


def export(
    evaluation: Evaluation,
    out: Path,
    *,
    target: float | None = None,
    acknowledge: Collection[str] = (),
    dataset: str | None = None,
    override: str | None = None,
) -> Release:
    portfolio, merge = evaluation.portfolio, evaluation.merge
    models, weights = merge.chosen(portfolio)
    method = merge.method if len(models) > 1 else "single"
    with registry.opened() as record:
        _approved(plan_export(evaluation, target, record, dataset), acknowledge, override)
    statement = statement_of(evaluation)
    _check_second_opinion(statement.figure(), evaluation, target)
    request, drawn = registry.request_id(merge.method, models, weights), None
    try:
        _check_destination(out, request)
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as scratch:
            # The check, the draw and the entry are committed together, before any file exists.
            with registry.opened() as record:
                plan = _approved(
                    plan_export(evaluation, target, record, dataset), acknowledge, override
                )
                assert plan.spending
                record.keep_keys(portfolio)
                if is_lottery(evaluation):
                    draw = record.draw(portfolio, models, weights)
                    at = [registry.fingerprint_of(model) for model in models].index(
                        draw.fingerprint
                    )
                    drawn, models, weights = models[at].name, (models[at],), (1.0,)
                    alone = Statement((models[0].steps,), (1.0,), evaluation.delta)
                    statement = replace(statement, released=at) if draw.first else alone
                entry = spending.enter(
                    plan.spending, evaluation, record, models, request=request, method=method,
                    certified=statement.figure(), override=override,
                )  # fmt: skip
            public = Path(scratch, "public")
            files, fingerprint = write_weights(public, models, weights)
            if len(models) > 1:
                _remember_average(evaluation, request, fingerprint, plan.spending.keys)
            document = _certificate(evaluation, statement, plan.spending.keys, files) | {
                "method": method
            }
            _write_json(public / "certificate.json", document)
            (public / "README.md").write_text(card.model_card(document), encoding="utf-8")
            internal = _record(evaluation, plan, target, acknowledge) | {
                "request": request,
                "drawn": drawn,
            }
            internal["ledger"] = {
                "entry": entry.number,
                "hash": entry.hash,
                "override": entry.body["override"],
            }
            # The record goes first: it is what lets a retry write to this folder again.
            _write_json(out / "internal" / "record.json", internal)
            (out / "public").mkdir(exist_ok=True)
            for file in public.iterdir():
                shutil.move(file, out / "public" / file.name)
    except OSError as error:
        raise InputError(
            f"{out}: cannot write the export ({error.strerror}). Choose another folder."
        ) from None
    warnings = tuple(dict.fromkeys((*evaluation.warnings, *plan.warnings)))
    return Release(
        out,
        statement.figure(),
        statement.own_figure(),
        drawn,
        warnings,
        entry.number,
        plan.spending.name,
    )


def _remember_average(
    evaluation: Evaluation, request: str, fingerprint: str, keys: dict[str, str]
) -> None:
    """So that it is known again if it comes back without its certificate."""
    figure = partial(merging.certified_figure, evaluation.portfolio, evaluation.merge)
    models, _ = evaluation.merge.chosen(evaluation.portfolio)
    with registry.opened() as record:
        for run in steps.union(model.steps for model in models):
            ties.keep(record.db, ties.Place(fingerprint, ties.UNORDERED, run), keys[run.key])
        record.record(request, fingerprint)
        record.keep_epsilon(fingerprint, figure, evaluation.delta)


def _approved(plan: Plan, acknowledge: Collection[str], override: str | None) -> Plan:
    if plan.refusal:
        raise Refused(plan.refusal)
    if plan.spending and plan.spending.over_budget and not (override or "").strip():
        raise Refused(f"{plan.spending.over_budget} To go ahead, give a reason with --override.")
    if missing := [notice for notice in plan.required if notice.code not in acknowledge]:
        raise Refused(
            "\n".join(f"{n.message} To accept this, add --acknowledge {n.code}." for n in missing)
        )
    return plan


def statement_of(evaluation: Evaluation) -> Statement:
    models, weights = evaluation.merge.chosen(evaluation.portfolio)
    if is_lottery(evaluation):
        return Statement(tuple(model.steps for model in models), weights, evaluation.delta)
    terms = merging.one_shot_terms(models, weights)
    total = sum(scale for scale, _ in terms)
    revealed = steps.union(model.steps for model in models)
    shares = tuple((scale / total, sigma) for scale, sigma in terms)
    return Statement((revealed,), (1.0,), evaluation.delta, one_shot=shares)


def _check_second_opinion(confirmed: Figure, evaluation: Evaluation, target: float | None) -> None:
    limit = target if target is not None and evaluation.certified.within(target) else 1e300
    if not confirmed.within(limit):
        raise Refused(
            "Recomputed with dp-accounting, ε is "
            f"{round_up(confirmed.epsilon or 0, 6):g} where the "
            f"screen had {show_epsilon(evaluation.certified.epsilon)}. The larger counts, and it "
            "misses the target. Change the weights or the target."
        )


def _check_destination(out: Path, request: str) -> None:
    if not out.exists() or not any(not name.startswith(".") for name in os.listdir(out)):
        return
    try:
        same = json.loads((out / "internal" / "record.json").read_bytes())["request"] == request
    except (OSError, ValueError, KeyError, TypeError):
        same = False
    if not same:
        raise InputError(f"{out}: it already holds other files. Choose a new or empty folder.")


def _certificate(
    evaluation: Evaluation, statement: Statement, keys: dict[str, str], files: dict[str, str]
) -> dict[str, Any]:
    return {
        **certificate.to_json(statement, keys),
        "unit": evaluation.portfolio.unit or "record",
        "protects": evaluation.portfolio.protected,
        "sha256": files,
        "software": {name: version(name) for name in ("dpmerge", "dp-accounting")},
    }


def _record(
    evaluation: Evaluation,
    plan: Plan,
    target: float | None,
    acknowledge: Collection[str],
) -> dict[str, Any]:
    portfolio, validation = evaluation.portfolio, evaluation.scorer.validation
    dataset = plan.spending.name if plan.spending else None
    singles, metric = evaluation.scorer.singles(), evaluation.scorer.metric
    accepted = [notice for notice in (*plan.required, *plan.optional) if notice.code in acknowledge]
    summary = replace(
        evaluation, warnings=tuple(dict.fromkeys((*evaluation.warnings, *plan.warnings)))
    ).to_json()
    for model, entry in zip(portfolio.models, summary["models"], strict=True):
        entry[metric.key] = metric.sign * singles[model].value if model in singles else None
        entry["metadata"] = {k: json_epsilon(v) for k, v in model.fields.items() if k != "history"}
        if model.file:
            entry |= {
                "sha256": storage.sha256(model.file),
                "fingerprint": registry.fingerprint_of(model),
            }
    return {
        "format": "dpmerge-record",
        "format_version": RECORD_VERSION,
        "created": database.now(),
        "target_epsilon": target,
        "dataset": dataset,
        **summary,
        "validation": validation and {
            "file": validation.file.name,
            "sha256": storage.sha256(validation.file),
            "public": validation.public,
        },
        "acknowledgements": [vars(notice) for notice in accepted],
        "command": _command(evaluation, validation, target, accepted, dataset),
    }  # fmt: skip


def _command(
    evaluation: Evaluation,
    validation: Validation | None,
    target: float | None,
    accepted: Sequence[Notice],
    dataset: str | None,
) -> str:
    merge = evaluation.merge
    words = ["dpmerge", "export", str(evaluation.portfolio.source or "."), "--method", merge.method]
    words += ["--weights", ",".join(map(repr, merge.weights)), "--delta", repr(evaluation.delta)]
    if target is not None:
        words += ["--epsilon", repr(target)]
    if validation:
        words += ["--validation", str(validation.file)]
        words += ["--label", validation.label_column] if validation.label_column else []
        words += ["--public-validation"] if validation.public else []
        for flag, value in (("--metric", validation.metric), ("--group", validation.group)):
            words += [flag, value] if value else []
    for factory in evaluation.portfolio.factories:
        words += ["--model", factory.name]
    if dataset not in (None, evaluation.portfolio.dataset, UNNAMED):
        words += ["--dataset", str(dataset)]
    for notice in accepted:
        words += ["--acknowledge", notice.code]
    return shlex.join([*words, "--out", "export"])


def _write_json(path: Path, document: object) -> None:
    path.parent.mkdir(exist_ok=True)
    storage.write_atomically(
        path, json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    )
