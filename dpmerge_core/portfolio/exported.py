"""Finds a certificate's runs among the table's own, where an export sits beside its inputs."""

import sqlite3
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from dpmerge_core import database
from dpmerge_core.portfolio.certified import KEYED
from dpmerge_core.portfolio.facts import Checkpoint
from dpmerge_core.portfolio.lineage import Lineage
from dpmerge_core.steps import Run, is_prefix, union


def same_runs(
    linked: Mapping[str, Lineage], checkpoints: Mapping[str, Checkpoint]
) -> dict[str, str]:
    """A certificate's key to the table's, where a checkpoint here is known to hold those steps."""
    runs = union(one.steps for one in linked.values())
    certified = {run.key: run for run in runs if run.key.startswith(KEYED)}
    if not certified:
        return {}
    query = "SELECT run_key, steps FROM run_keys WHERE fingerprint = ? AND generation = ?"
    lengths = {run.key: run.length for run in runs}
    pairs = set()
    with database.transaction() as db:
        for name in linked.keys() & checkpoints.keys():
            for generation, run in enumerate(reversed(linked[name].steps)):
                for key, tied in db.execute(query, (checkpoints[name].fingerprint, generation)):
                    theirs = certified.get(KEYED + key)
                    if not theirs or run.key in certified or not _holds(run, tied, theirs):
                        continue
                    if continues(db, key, min(tied, run.length), lengths[run.key]):
                        pairs.add((theirs.key, run.key))
    # Runs that a table or a certificate keeps apart stay apart.
    uses = Counter(key for pair in pairs for key in pair)
    held = [{run.key for run in one.steps} for one in linked.values()]
    return {
        theirs: ours
        for theirs, ours in pairs
        if uses[theirs] == uses[ours] == 1 and not any({theirs, ours} <= keys for keys in held)
    }


def continues(db: sqlite3.Connection, key: str, tied: int, length: int) -> bool:
    """If the run went on elsewhere, steps past the last checkpoint known here are a branch."""
    (longest,) = db.execute("SELECT max(steps) FROM run_keys WHERE run_key = ?", (key,)).fetchone()
    return tied >= min(length, longest)


def _holds(ours: Run, tied: int, theirs: Run) -> bool:
    alike = replace(ours, key=theirs.key, phases=theirs.phases, group=theirs.group) == theirs
    return alike and tied >= theirs.length and is_prefix(theirs.phases, ours.phases)


def joined(linked: Mapping[str, Lineage], keys: Mapping[str, str]) -> dict[str, Lineage]:
    def renamed(one: Lineage) -> Lineage:
        steps = tuple(replace(run, key=keys.get(run.key, run.key)) for run in one.steps)
        certified = (run.key for run in one.steps if run.key.startswith(KEYED))
        return replace(one, steps=steps, inherited=frozenset(keys.get(k, k) for k in certified))

    return {name: renamed(one) for name, one in linked.items()}
