"""The LC figures that move with the weights: step-wise, and one-shot Gaussian."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dpmerge_core.accounting import figures
from dpmerge_core.accounting.cost import (
    LEAST_AMPLIFIED_NOISE,
    Cost,
    Mixture,
    cost_of,
    priced_phases,
)
from dpmerge_core.accounting.figures import Figure
from dpmerge_core.accounting.profiles import pool_upward
from dpmerge_core.steps import Phase, Run, Steps

_MOST_SHIFTS = 1024
_MOST_POSITIONS = 500


@dataclass(frozen=True)
class Term:
    """A run inside the average. `scale` is weight × learning rate × clip norm."""

    run: Run
    scale: float


def one_shot_cost(terms: Sequence[tuple[float, float]]) -> Cost:
    """The average of independent Gaussian releases, from each (weight × sensitivity, σ)."""
    total = sum(scale for scale, _ in terms)
    noise = math.hypot(*(scale / total * sigma for scale, sigma in terms))
    return cost_of((Run("average", (Phase(noise, 1.0, 1),)),))


def pooled_cost(terms: Sequence[Term], ancestors: Steps) -> Cost:
    """Treats the runs' steps at each position as one Gaussian mechanism on the average."""
    base = cost_of(ancestors)
    mu_squared, mixtures = base.mu_squared, []
    for active, count in _positions(terms):
        reach = np.array([scale / phase.sample_rate for scale, phase in active])
        reach /= reach.max()
        noise = math.hypot(*(reach * [phase.noise_multiplier for _, phase in active]))
        if noise < 1e-9:
            return Cost(mu_squared=math.inf)
        rates = [phase.sample_rate for _, phase in active]
        if min(rates) == 1 or noise < LEAST_AMPLIFIED_NOISE * reach.sum():
            mu_squared += count * float(reach.sum() / noise) ** 2
            continue
        shifts, chances = np.zeros(1), np.ones(1)
        for shift, rate in sorted(zip(reach / noise, rates, strict=True)):
            shifts, chances = pool_upward(
                np.concatenate([shifts, shifts + shift]),
                np.concatenate([chances * (1 - rate), chances * rate]),
                _MOST_SHIFTS,
            )
            shifts, chances = shifts[chances > 0], chances[chances > 0]
        mixtures.append(Mixture(tuple(shifts.tolist()), tuple(chances.tolist()), count))
    return replace(base, mu_squared=mu_squared, mixtures=tuple(mixtures))


def figure(terms: Sequence[Term], ancestors: Steps, certified: Figure, delta: float) -> Figure:
    """The step-wise figure: by each accountant, the smaller of the pooled and certified ε."""
    if sum(len(priced_phases(term.run)) for term in terms) > _MOST_POSITIONS:
        return Figure(note=f"The noise schedules have over {_MOST_POSITIONS} phases in all.")
    pooled = figures.of_costs([pooled_cost(terms, ancestors)], [1.0], delta)

    def smaller(ours: float | None, bound: float | None) -> float | None:
        return ours if ours is None or bound is None else min(ours, bound)

    return Figure(
        smaller(pooled.rdp, certified.rdp), smaller(pooled.pld, certified.pld), pooled.note
    )


def _positions(terms: Sequence[Term]) -> Iterator[tuple[list[tuple[float, Phase]], int]]:
    """Stretches of positions with the same active phases, from the runs' last step backwards."""
    left = [(term.scale, list(priced_phases(term.run))) for term in terms]
    while left := [(scale, phases) for scale, phases in left if phases]:
        count = min(phases[-1].steps for _, phases in left)
        yield [(scale, phases[-1]) for scale, phases in left], count
        for _, phases in left:
            last = phases.pop()
            if last.steps > count:
                phases.append(replace(last, steps=last.steps - count))
