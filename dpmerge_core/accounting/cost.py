"""Reduces a set of steps to the mechanisms that have to be composed."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from dpmerge_core.steps import Claim, Phase, Run, Steps, coalesce

# Below this the privacy loss outgrows a grid. Giving up amplification errs upward.
LEAST_AMPLIFIED_NOISE = 0.01
# More noise than this is priced as this much, which keeps σ² finite.
_MOST_NOISE = 1e9
_MANY_PHASES = 64
_NOISE_ROUNDING = math.log(1.003)


@dataclass(frozen=True)
class Mixture:
    """`count` repeats of the pair (Σ chanceᵢ·N(shiftᵢ, 1), N(0, 1))."""

    shifts: tuple[float, ...]
    chances: tuple[float, ...]
    count: int


@dataclass(frozen=True)
class Cost:
    """A composition of mechanisms. Equal costs have equal ε, so this is the cache key."""

    phases: tuple[Phase, ...] = ()  # Poisson-subsampled Gaussians
    mu_squared: float = 0.0  # all plain Gaussians, which compose to one
    claims: tuple[Claim, ...] = ()
    rho: float = 0.0
    mixtures: tuple[Mixture, ...] = ()  # pooled positions of step-wise LC

    @property
    def sampled_steps(self) -> int:
        return sum(p.steps for p in self.phases) + sum(m.count for m in self.mixtures)

    @property
    def unbounded(self) -> bool:
        return math.inf in (self.mu_squared, self.rho, *(c.epsilon for c in self.claims))


def cost_of(steps: Steps) -> Cost:
    sampled: Counter[tuple[float, float]] = Counter()
    gaussians = []
    for phase in (phase for run in steps for phase in priced_phases(run)):
        sigma = min(phase.noise_multiplier, _MOST_NOISE)
        if phase.sample_rate < 1 and sigma >= LEAST_AMPLIFIED_NOISE:
            sampled[sigma, phase.sample_rate] += phase.steps
        else:
            gaussians.append(phase.steps / sigma**2 if sigma > 1 / _MOST_NOISE else math.inf)
    return Cost(
        phases=tuple(Phase(*kind, total) for kind, total in sorted(sampled.items())),
        mu_squared=math.fsum(gaussians),
        claims=tuple(sorted(run.claim for run in steps if run.claim)),
        rho=math.fsum(run.rho or 0.0 for run in steps),
    )


def priced_phases(run: Run) -> tuple[Phase, ...]:
    """The run's phases as they are charged, which is never less than as they ran."""
    if run.shuffled:
        return coalesce(_epochs(run.phases))
    if len(run.phases) > _MANY_PHASES:
        return coalesce(
            Phase(_rounded_down(p.noise_multiplier), p.sample_rate, p.steps) for p in run.phases
        )
    return run.phases


def _rounded_down(sigma: float) -> float:
    if sigma == 0:
        return sigma
    return min(sigma, math.exp(math.floor(math.log(sigma) / _NOISE_ROUNDING) * _NOISE_ROUNDING))


def _epochs(phases: tuple[Phase, ...]) -> Iterator[Phase]:
    """Shuffled batches: one unamplified Gaussian for each epoch begun, at its least noise."""
    for rate, group in groupby(phases, key=lambda phase: phase.sample_rate):
        # The floor allows for a dropped last batch; the slack, for 1/(1/n) falling below n.
        per_epoch = math.floor(min(1 / rate, 1e18) + 1e-6)
        done, least = 0, math.inf
        for phase in group:
            least = min(least, phase.noise_multiplier)
            finished, done = divmod(done + phase.steps, per_epoch)
            if finished:
                yield Phase(least, 1.0, 1)
                least = phase.noise_multiplier if done else math.inf
            if finished > 1:
                yield Phase(phase.noise_multiplier, 1.0, finished - 1)
        if done:
            yield Phase(least, 1.0, 1)
