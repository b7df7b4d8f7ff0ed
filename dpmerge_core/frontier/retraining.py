"""The noise that a new run would need to meet a limit by itself."""

import math
from dataclasses import dataclass, replace

from scipy import optimize

from dpmerge_core.accounting.cost import cost_of
from dpmerge_core.common.display import round_up
from dpmerge_core.frontier.measures import Measure
from dpmerge_core.portfolio.model import Model
from dpmerge_core.steps import Phase, Run, RunOfModel

_LEAST_NOISE, _MOST_NOISE = 0.05, 1e7


@dataclass(frozen=True)
class NewRun:
    noise_multiplier: float
    sample_rate: float
    steps: int
    shuffled: bool

    def __str__(self) -> str:
        if self.noise_multiplier == math.inf:
            return "No amount of noise would bring a new run to that."
        how = (
            f"q {self.sample_rate:.4g}, {self.steps:,} "
            f"step{'s' * (self.steps > 1)}{', shuffled' * self.shuffled}"
        )
        return f"A new run ({how}) would need σ {self.noise_multiplier:g}."


def new_run(like: Model | None, measure: Measure, limit: float) -> NewRun:
    """From public or random weights, with the sampling and length of `like`."""
    run = (
        like.run
        if like and like.run and like.run.phases
        else Run(
            RunOfModel("new"),
            (Phase(1, 1, 1),),
            group=like.steps[0].group if like and like.steps else 1,
        )
    )
    rate = max(phase.sample_rate for phase in run.phases)
    sigma = least_noise(replace(run, phases=(Phase(1, rate, run.length),)), measure, limit)
    return NewRun(sigma, rate, run.length, run.shuffled)


def least_noise(run: Run, measure: Measure, limit: float) -> float:
    """For a run of one phase, rounded up to three digits."""

    def excess(log_sigma: float) -> float:
        phase = replace(run.phases[0], noise_multiplier=math.exp(log_sigma))
        return min(measure.of_cost(cost_of((replace(run, phases=(phase,)),))), 1e300) - limit

    low = high = 0.0
    while excess(high) > 0:
        low, high = high, high + 1.5
        if high > math.log(_MOST_NOISE):
            return math.inf
    while excess(low) <= 0:
        low, high = low - 0.75, low
        if low < math.log(_LEAST_NOISE):
            return round_up(math.exp(high), 3)
    sigma = round_up(
        math.exp(optimize.brentq(lambda x: excess(x) or -1e-9, low, high, xtol=3e-4)), 3
    )
    while excess(math.log(sigma)) > 0:
        sigma = round_up(sigma * 1.0001, 3)
    return sigma
