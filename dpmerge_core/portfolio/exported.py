"""Finds a certificate's runs among the table's own, where an export sits beside its inputs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from dpmerge_core import database
from dpmerge_core.portfolio import ties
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
    lengths = {run.key: run.length for run in runs}
    pairs = set()
    with database.transaction() as db:
        for name in linked.keys() & checkpoints.keys():
            for place in ties.places(
                checkpoints[name].fingerprint, linked[name].steps, _certified(linked[name])
            ):
                run = place.run
                for key in ties.keys_at(db, place):
                    theirs = certified.get(KEYED + key)
                    if not theirs or run.key in certified or not _holds(run, theirs):
                        continue
                    if ties.continues(db, key, run.length, lengths[run.key]):
                        pairs.add((theirs.key, run.key))
    # Runs that a table or a certificate keeps apart stay apart.
    uses = Counter(key for pair in pairs for key in pair)
    held = [{run.key for run in one.steps} for one in linked.values()]
    return {
        theirs: ours
        for theirs, ours in pairs
        if uses[theirs] == uses[ours] == 1 and not any({theirs, ours} <= keys for keys in held)
    }


def _certified(one: Lineage) -> set[str]:
    return {run.key for run in one.steps if run.key.startswith(KEYED)}


def _holds(ours: Run, theirs: Run) -> bool:
    alike = replace(ours, key=theirs.key, phases=theirs.phases, group=theirs.group) == theirs
    return alike and is_prefix(theirs.phases, ours.phases)


def joined(linked: Mapping[str, Lineage], keys: Mapping[str, str]) -> dict[str, Lineage]:
    def renamed(one: Lineage) -> Lineage:
        steps = tuple(replace(run, key=keys.get(run.key, run.key)) for run in one.steps)
        return replace(
            one, steps=steps, inherited=frozenset(keys.get(k, k) for k in _certified(one))
        )

    return {name: renamed(one) for name, one in linked.items()}
