"""Which steps models share: checkpoints of one run, parents, and runs with the same noise."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dpmerge_core.messages import InputError, listing, quoted
from dpmerge_core.portfolio.facts import Checkpoint
from dpmerge_core.portfolio.training import Training, describe
from dpmerge_core.steps import Phase, Run, Steps, coalesce, count, is_prefix, split, union


@dataclass
class Lineage:
    run: Run | None
    steps: Steps
    ancestors: tuple[str, ...]
    inherited: frozenset[str] = frozenset()


@dataclass
class Family:
    """Links the trainings. Each `where` starts the message about that model."""

    trainings: Mapping[str, Training]
    checkpoints: Mapping[str, Checkpoint]
    where: Mapping[str, str]
    linked: dict[str, Lineage] = field(default_factory=dict)

    def link(self, name: str, path: tuple[str, ...] = ()) -> Lineage:
        if name in path:
            raise InputError(
                f"{self.where[path[0]]}: the parents form a circle "
                f"({' → '.join((*path, name))}). Correct the parent column."
            )
        if name not in self.linked:
            parent = self._parent(name)
            above = self.link(parent, (*path, name)) if parent else Lineage(None, (), ())
            ancestors = (*above.ancestors, parent) if parent else ()
            if export := self.trainings[name].export:
                self._check_keys(name, export.steps)
                above = Lineage(None, export.steps, ())
                ancestors = tuple(filter(None, [self.trainings[name].fields.get("parent")]))
            self.linked[name] = self._extend(name, parent, above, ancestors)
        return self.linked[name]

    def _check_keys(self, name: str, runs: Steps) -> None:
        others = {
            (r.key, r) for one in self.trainings.values() if one.export for r in one.export.steps
        }
        for run, other in ((run, other) for run in runs for key, other in others if key == run.key):
            shorter, longer = sorted((run, other), key=lambda one: one.length)
            same = replace(shorter, phases=(), group=1) == replace(longer, phases=(), group=1)
            if not (same and is_prefix(shorter.phases, longer.phases)):
                raise InputError(
                    f"{self.where[name]}: two certificates describe one run differently, so one of "
                    "them has wrong "
                    "metadata. Replace them by rows with the right values."
                )

    def _parent(self, name: str) -> str | None:
        parent = self.trainings[name].fields.get("parent")
        if parent is None or self.trainings[name].export:
            return None
        matches = [n for n in self.where if n == parent] or [
            n for n in self.where if n.casefold() == parent.casefold()
        ]
        if len(matches) != 1:
            raise InputError(
                f"{self.where[name]}: parent {quoted(parent)} is not the name of any model here. "
                "Its steps count too, so add a row for it (it needs no file), or the certificate "
                "of the export that it is."
            )
        if matches[0] not in self.trainings:
            raise InputError(
                f"{self.where[name]}: its parent {parent} has no ε yet. Fix that first."
            )
        return matches[0]

    def _extend(
        self, name: str, parent: str | None, above: Lineage, ancestors: tuple[str, ...]
    ) -> Lineage:
        training = self.trainings[name]
        run, fields = training.run, training.fields
        if run is None:
            return Lineage(None, above.steps, ancestors)
        if fields.get("history_includes_parent") and not parent:
            raise InputError(
                f"{self.where[name]}: history_includes_parent needs a parent. Name it."
            )
        phases, run_id = run.phases, self._run_id(name)
        key = f"run:{run_id}" if run_id else f"model:{name}"
        continued = fields.get("history_includes_parent")
        if parent and continued:
            phases = self._after_parent(name, parent, phases)
        if parent and above.run and run_id and run_id == self._run_id(parent):
            if continued:
                key, phases = above.run.key, coalesce((*above.run.phases, *phases))
            else:
                # A fresh engine starts a new epoch, and under the same seed replays the noise.
                key += f" after {parent}"
        run = replace(run, key=key, phases=phases)
        extra = self._unnoised(name)
        return Lineage(run, union([above.steps, extra, (run,)]), ancestors)

    def _after_parent(self, name: str, parent: str, phases: tuple[Phase, ...]) -> tuple[Phase, ...]:
        # Only what the parent's own accountant showed: the least that can have been included.
        earlier = run.phases if (run := self.trainings[parent].run) else ()
        if earlier and is_prefix(earlier, phases) and count(phases) > count(earlier):
            return split(phases, count(earlier))[1]
        raise InputError(
            f"{self.where[name]}: history_includes_parent is set, but its history "
            f"({describe(phases)}) does not continue that of {parent}. Clear it, or correct them."
        )

    def _run_id(self, name: str) -> str | None:
        return self.trainings[name].fields.get("run_id")

    def _unnoised(self, name: str) -> Steps:
        checkpoint = self.checkpoints.get(name)
        frozen = self.trainings[name].fields.get("frozen_batchnorm")
        if checkpoint and checkpoint.running_statistics and not frozen:
            return (Run(f"statistics:{name}", (Phase(0.0, 1.0, 1),)),)
        return ()

    def check_run(self, name: str) -> None:
        """Checkpoints of one run must tell one story, or none of them can be believed."""
        mine = self.linked[name]
        for other, theirs in self.linked.items():
            if other == name or not (mine.run and theirs.run) or mine.run.key != theirs.run.key:
                continue
            shorter, longer = sorted((mine.run, theirs.run), key=lambda run: run.length)
            if not is_prefix(shorter.phases, longer.phases) or shorter.shuffled != longer.shuffled:
                fault = "neither history is the start of the other, or their sampling differs"
            elif _before(mine) != _before(theirs):
                fault = "their parents differ"
            elif shorter.length == longer.length and self._differ(name, other):
                fault = "their weights differ after the same number of steps"
            elif setting := self._unlike(name, other):
                fault = f"their {setting}"
            else:
                continue
            raise InputError(
                f"{self.where[name]}: {listing([name, other])} share a run_id, but {fault}. "
                "Give separate runs separate run_ids, or correct the metadata."
            )

    def _unlike(self, first: str, second: str) -> str:
        """A sweep's id is easily taken for a run's. Separate runs show in their settings."""
        ours, theirs = self.trainings[first].fields, self.trainings[second].fields
        if first == theirs.get("parent") or second == ours.get("parent"):
            return ""
        differ = [key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]]
        if keys := sorted({"seed", "max_grad_norm", "optimizer"} & {*differ}):
            return f"{keys[0]} differs"
        if "learning_rate" in differ and not any("lr_schedule" in one for one in (ours, theirs)):
            return "learning_rate differs, and no lr_schedule says that it changed within the run"
        return ""

    def _differ(self, first: str, second: str) -> bool:
        prints = {c.fingerprint for n in (first, second) if (c := self.checkpoints.get(n))}
        return len(prints) > 1


def _before(lineage: Lineage) -> set[tuple[str, int]]:
    own = lineage.run.key if lineage.run else None
    steps = (run for run in lineage.steps if not run.key.startswith("statistics:"))
    return {(run.key, run.length) for run in steps if run.key != own}


def marked(
    linked: Mapping[str, Lineage], labels: Mapping[str, set[str]], group: int
) -> dict[str, Lineage]:
    """Gives each run its group size, and its models' labels, renamed so that no seed travels."""
    names: dict[str, str] = {}
    by_run = defaultdict(set)
    own = {name: lineage.run.key for name, lineage in linked.items() if lineage.run}
    # A certificate's runs have no model of their own, and are labelled by key.
    for holder in [*own, *sorted(labels.keys() - linked.keys())]:
        for label in sorted(labels[holder]):
            by_run[own.get(holder, holder)].add(names.setdefault(label, str(len(names))))

    def mark(run: Run) -> Run:
        return replace(run, noise_sources=frozenset(by_run[run.key]), group=group)

    return {
        name: replace(one, run=one.run and mark(one.run), steps=tuple(map(mark, one.steps)))
        for name, one in linked.items()
    }
