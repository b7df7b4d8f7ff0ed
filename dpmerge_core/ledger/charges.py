"""What a release costs: the RDP of the steps that it newly reveals."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dpmerge_core.accounting import figures, rdp
from dpmerge_core.accounting.cost import cost_of
from dpmerge_core.accounting.figures import json_epsilon
from dpmerge_core.accounting.profiles import Floats
from dpmerge_core.portfolio.certified import run_from_json, run_to_json
from dpmerge_core.steps import Run, Steps, is_prefix, split

ALL_PARTS = ""


def newly_revealed(run: Run, known: Sequence[Run]) -> Run | None:
    """What is left of a run after all that was revealed under its key. In doubt, all of it."""
    left: Run | None = run
    for old in known:
        if (
            replace(old, phases=(), group=1) != replace(run, phases=(), group=1)
            or old.group < run.group
        ):
            continue
        if is_prefix(run.phases, old.phases):
            return None
        if left and is_prefix(old.phases, run.phases) and run.length - old.length < left.length:
            rest = split(run.phases, old.length)[1]
            # A shuffled run may stop within an epoch, which the rest then begins anew.
            again = [replace(rest[0], steps=math.ceil(1 / rest[0].sample_rate) - 1 or 1)]
            whole = sum(phase.steps * phase.sample_rate for phase in old.phases)
            cut = run.shuffled and abs(whole - round(whole)) > 1e-9
            left = replace(run, phases=(*again, *rest) if cut else rest)
    return left


@dataclass(frozen=True, eq=False)
class Charge:
    """A distribution over sets of new steps. `parts` lists the parts of each run that has some."""

    outcomes: tuple[Steps, ...]
    chances: tuple[float, ...]
    parts: Mapping[str, Sequence[str]]
    # By part, as the entry stored them, so that no later accountant changes what was spent.
    stored: Mapping[str, Sequence[float | str]] | None = None

    def _within(self, part: str | None) -> list[Steps]:
        """None is the whole dataset. ALL_PARTS is any part that no run names."""
        if part is None:
            return list(self.outcomes)
        return [
            tuple(
                run for run in steps if not self.parts.get(run.key) or part in self.parts[run.key]
            )
            for steps in self.outcomes
        ]

    @cached_property
    def _named(self) -> set[str]:
        return {part for parts in self.parts.values() for part in parts}

    def _view(self, part: str, registered: Collection[str]) -> str | None:
        if not self._named or not self._named <= set(registered):
            return None
        return part if part in self._named else ALL_PARTS

    @cached_property
    def _curves(self) -> dict[str, Floats]:
        """Without the claims that have no RDP. The whole dataset's is under '*'."""
        if self.stored is not None:
            return {part: np.array(curve, dtype=float) for part, curve in self.stored.items()}
        views: list[str | None] = [
            None,
            *([ALL_PARTS, *sorted(self._named)] if self._named else []),
        ]
        found = {}
        for view in views:
            costs = [cost_of(steps) for steps in self._within(view)]
            curves = [
                rdp.curve(replace(c, claims=tuple(x for x in c.claims if not x.delta)))
                for c in costs
            ]
            mixer = rdp.Mixer([curve for curve in curves if curve is not None])
            found["*" if view is None else f":{view}"] = mixer.curve(np.array(self.chances))
        return found

    def at(self, order: float, part: str, registered: Collection[str]) -> float:
        view = self._view(part, registered)
        return float(
            self._curves["*" if view is None else f":{view}"][rdp.ORDERS.searchsorted(order - 1e-9)]
        )

    def claimed(self, part: str, registered: Collection[str]) -> tuple[float, float]:
        """The (ε, δ) of the steps that are known by nothing else, in the costliest outcome."""
        if not any(run.claim for steps in self.outcomes for run in steps):
            return 0.0, 0.0
        sets = [
            [c for c in cost_of(s).claims if c.delta]
            for s in self._within(self._view(part, registered))
        ]
        return max(sum(c.epsilon for c in s) for s in sets), max(
            sum(c.delta for c in s) for s in sets
        )

    def touches(self, part: str, registered: Collection[str]) -> bool:
        return any(self._within(self._view(part, registered)))

    def pld(self, delta: float, part: str, registered: Collection[str]) -> float:
        found = figures.of_lottery(
            self._within(self._view(part, registered)), self.chances, delta
        ).epsilon
        return figures.or_infinity(found)

    def to_json(self) -> dict[str, Any]:
        return {
            "outcomes": [[stored_run(run) for run in steps] for steps in self.outcomes],
            "chances": list(self.chances),
            "parts": {key: list(parts) for key, parts in self.parts.items()},
            "rdp": {
                part: [json_epsilon(x) for x in curve.tolist()]
                for part, curve in self._curves.items()
            },
        }


def stored_run(run: Run) -> dict[str, Any]:
    return run_to_json(run, run.key)


def charge_from_json(body: Mapping[str, Any]) -> Charge:
    outcomes = tuple(tuple(map(run_from_json, runs)) for runs in body["outcomes"])
    return Charge(outcomes, tuple(body["chances"]), body["parts"], body["rdp"])
