"""Runs as certificates and the ledger store them, and the steps that an export has revealed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dpmerge_core import database, storage
from dpmerge_core.messages import InputError
from dpmerge_core.portfolio import limits, tables
from dpmerge_core.portfolio.columns import parse_history
from dpmerge_core.steps import Claim, Run, Steps

FORMAT = "dpmerge-certificate"
FORMAT_VERSION = 1
# Marks a run that came with its lasting key.
KEYED = "key:"


def run_to_json(run: Run, key: str) -> dict[str, Any]:
    common = {"key": key, "records_per_person": run.group}
    if run.claim:
        return {**common, "claim": {"epsilon": run.claim.epsilon, "delta": run.claim.delta}}
    if run.rho is not None:
        return {**common, "rho": run.rho}
    return {
        **common,
        "steps": [0, run.length],
        "phases": [[p.noise_multiplier, p.sample_rate, p.steps] for p in run.phases],
        "shuffled": run.shuffled,
    }


def run_from_json(entry: Mapping[str, Any]) -> Run:
    """Raises KeyError, TypeError or ValueError on whatever is missing or impossible."""
    if sum(kind in entry for kind in ("claim", "rho", "phases")) != 1:
        raise ValueError("a run has exactly one of phases, claim and rho")
    if (group := entry["records_per_person"]) not in range(1, limits.RECORDS_PER_PERSON + 1):
        raise ValueError("records_per_person is impossible")
    run = Run(str(entry["key"]), group=int(group))
    if "claim" in entry:
        return replace(
            run, claim=Claim(float(entry["claim"]["epsilon"]), float(entry["claim"]["delta"]))
        )
    if "rho" in entry:
        if not entry["rho"] >= 0:
            raise ValueError("rho must be 0 or more")
        return replace(run, rho=float(entry["rho"]))
    run = replace(run, phases=parse_history(entry["phases"]), shuffled=bool(entry["shuffled"]))
    if not run.length or entry["steps"] != [0, run.length]:
        raise ValueError("a run's steps do not match its phases")
    return run


@dataclass(frozen=True)
class Export:
    """What an export brings as a parent: its revealed steps, and no credit for a lottery."""

    steps: Steps
    unit: str
    hashes: frozenset[str]


def read_export(path: Path) -> Export:
    document = tables.read_json(path)
    try:
        if (document["format"], document["format_version"]) != (FORMAT, FORMAT_VERSION):
            raise ValueError("this dpmerge does not read its format")
        runs = document["outcomes"][document["released_outcome"]]["runs"]
        if len(runs) > limits.RUNS:
            raise ValueError("it has too many runs")
        steps = tuple(replace(run, key=KEYED + run.key) for run in map(run_from_json, runs))
        if len({run.key for run in steps}) < len(steps):
            raise ValueError("a run is listed twice")
        return Export(steps, str(document["unit"]), frozenset(document["sha256"].values()))
    except (LookupError, TypeError, ValueError, OverflowError, AttributeError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path.name}: this is not a whole dpmerge certificate ({fault}). Get it again."
        ) from None


def remembered_seeds(export: Export) -> dict[str, set[str]]:
    """Each run's seed digests. A certificate has none, but the exporting installation kept them."""
    query = "SELECT digest FROM seeds WHERE run_key = ?"
    with database.transaction() as db:
        return {
            run.key: {digest for (digest,) in db.execute(query, (run.key.removeprefix(KEYED),))}
            for run in export.steps
        }


def is_certificate(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(400)


def beside(file: Path) -> Export | None:
    """The export that this very weight file is, if its certificate lies next to it."""
    found = [
        read_export(path) for path in sorted(file.parent.glob("*.json")) if is_certificate(path)
    ]
    digest = found and storage.sha256(file)
    return next((export for export in found if digest in export.hashes), None)
