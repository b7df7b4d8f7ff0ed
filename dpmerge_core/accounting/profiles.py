"""Privacy profiles: δ as a function of ε, with the two directions kept apart."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpmerge_core.messages import round_up
from dpmerge_core.steps import Claim

Floats = NDArray[np.float64]
# ε to (δ when a unit is removed, δ when it is added)
Profile = Callable[[float], tuple[float, float]]

_DIGITS = 7
_LARGEST_EPSILON = 1e30
_MOST_CLAIM_LOSSES = 2048


def no_privacy(epsilon: float) -> tuple[float, float]:
    return 1.0, 1.0


def gaussian(mu: float) -> Profile:
    """The closed form of Balle and Wang (2018), through erfcx so that e^ε cannot overflow."""

    def one_way(epsilon: float) -> float:
        if epsilon < 0:
            return -math.expm1(epsilon) + math.exp(epsilon) * one_way(-epsilon)
        if mu == 0:
            return 0.0
        z = epsilon / mu - mu / 2
        scaled = 0.5 * math.exp(-z * z / 2) * special.erfcx((z + mu) / math.sqrt(2))
        # The factor covers round-off in the difference.
        return max(0.0, float(special.ndtr(-z) * (1 + 1e-13) - scaled))

    def profile(epsilon: float) -> tuple[float, float]:
        delta = one_way(epsilon)
        return delta, delta

    return profile


@dataclass(frozen=True, eq=False)
class Table:
    """One direction's δ at ε = (first + i)·grid."""

    first: int
    grid: float
    deltas: Floats

    def at(self, epsilon: float) -> float:
        """δ is convex in e^ε, so a chord in e^ε rounds up."""
        index = math.floor(epsilon / self.grid) - self.first
        if index >= len(self.deltas) - 1:
            return float(self.deltas[-1])
        if index < 0:
            return 1 - (1 - float(self.deltas[0])) * math.exp(epsilon - self.first * self.grid)
        past = epsilon - (self.first + index) * self.grid
        share = math.exp(past - self.grid) * math.expm1(-past) / math.expm1(-self.grid)
        return float(self.deltas[index] + share * (self.deltas[index + 1] - self.deltas[index]))


def tabulated(remove: Table, add: Table) -> Profile:
    return lambda epsilon: (remove.at(epsilon), add.at(epsilon))


def claimed_delta(claims: Sequence[Claim]) -> float:
    """The least δ at which these claims together have a finite ε."""
    floor = 0.0
    for claim in claims:
        floor += claim.delta * (1 - floor)
    return floor


def with_claims(base: Profile, claims: Sequence[Claim]) -> Profile:
    """Composes `base` with the worst mechanism that meets each claim (Kairouz et al., 2015).

    Kept off the FFT's grid, whose round-off would make a claim unbounded at its own δ.
    """
    if not claims:
        return base
    losses, chances = np.zeros(1), np.ones(1)
    for claim in claims:
        high = special.expit(claim.epsilon)
        losses = np.concatenate([losses + claim.epsilon, losses - claim.epsilon])
        chances = np.concatenate([chances * high, chances * special.expit(-claim.epsilon)])
        losses, chances = pool_upward(losses, chances, _MOST_CLAIM_LOSSES)
    floor = claimed_delta(claims)

    def profile(epsilon: float) -> tuple[float, float]:
        remove, add = floor + (1 - floor) * (chances @ [base(epsilon - x) for x in losses])
        return float(remove), float(add)

    return profile


def pool_upward(values: Floats, chances: Floats, most: int) -> tuple[Floats, Floats]:
    """A distribution on at most `most` values, in which no value has moved down."""
    values, index = np.unique(values, return_inverse=True)
    chances = np.bincount(index, chances).astype(float)
    if len(values) <= most:
        return values, chances
    bins = np.ceil((values - values[0]) / (values[-1] - values[0]) * (most - 1))
    starts = np.flatnonzero(np.diff(bins, prepend=-1))
    return np.maximum.reduceat(values, starts), np.add.reduceat(chances, starts)


def least_epsilon(profiles: Sequence[Profile], chances: Sequence[float], delta: float) -> float:
    """The least ε, rounded up to seven digits, at which Σ chanceᵢ·δᵢ(ε) ≤ δ in each direction."""

    def holds(epsilon: float) -> bool:
        remove = add = 0.0
        for profile, chance in zip(profiles, chances, strict=True):
            deltas = profile(epsilon)
            # Summing differences keeps δᵢ = δ exact, whatever the chances round to.
            remove += chance * (deltas[0] - delta)
            add += chance * (deltas[1] - delta)
        return remove <= 0 and add <= 0

    if holds(0.0):
        return 0.0
    low, high = 0.0, 1.0
    while not holds(high):
        low, high = high, high * 8
        if high > _LARGEST_EPSILON:
            return math.inf
    while high - low > max(high * 1e-8, 1e-15):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    # A claim of exactly 0.3 must not come back as 0.3000001.
    short = round_up(low, _DIGITS)
    return short if holds(short) else round_up(high, _DIGITS)
