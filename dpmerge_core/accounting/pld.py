"""The PLD accountant in numpy: dp-accounting's method, fast enough for a slider."""

import math
from functools import lru_cache

import numpy as np
from scipy import fft, signal

from dpmerge_core.accounting import mixture, profiles
from dpmerge_core.accounting.cost import Cost, Mixture
from dpmerge_core.accounting.mixture import LossDistribution
from dpmerge_core.accounting.profiles import Profile, Table

# The FFT's round-off moves δ by about a tenth of this for each step, with either sign.
ROUND_OFF = 1e-15
_TAIL = 1e-16
_MOST_POINTS_A_STEP = 2**17
_MOST_POINTS = 2**20


def least_delta(cost: Cost) -> float:
    """Below this δ the FFT's round-off would count."""
    return max(cost.sampled_steps, 10) / 1e13 if cost.sampled_steps else 0.0


@lru_cache(maxsize=256)
def grid_for(cost: Cost) -> float | None:
    """The spacing of losses, or None where a closed form needs no grid.

    A grid h adds about h²/6 to each step's variance, so it is set against the mean loss of a step.
    """
    if not cost.sampled_steps or cost.unbounded:
        return None
    positions = _positions(cost)
    counts = np.array([position.count for position in positions], dtype=float)
    means, variances, ranges = np.array([mixture.moments(p) for p in positions]).T
    accurate = 0.05 * math.sqrt(counts @ means / counts.sum())
    width = 18 * math.sqrt(counts @ variances) + 2 * ranges.max()
    grid = max(accurate, ranges.max() / _MOST_POINTS_A_STEP, width / _MOST_POINTS, 1e-9)
    return float(f"{grid:.2g}")


@lru_cache(maxsize=128)
def profile(cost: Cost) -> Profile:
    """The privacy profile of everything in `cost` but its ρ, which has none."""
    if cost.unbounded:
        return profiles.no_privacy
    grid = grid_for(cost)
    if grid is None:
        return profiles.with_claims(profiles.gaussian(math.sqrt(cost.mu_squared)), cost.claims)
    positions = _positions(cost)
    counts = [position.count for position in positions]
    remove, add = zip(*(mixture.discretise(position, grid) for position in positions), strict=True)
    composed = profiles.tabulated(_compose(remove, counts, grid), _compose(add, counts, grid))
    return profiles.with_claims(composed, cost.claims)


def _positions(cost: Cost) -> list[Mixture]:
    positions = [
        Mixture((0.0, 1 / p.noise_multiplier), (1 - p.sample_rate, p.sample_rate), p.steps)
        for p in cost.phases
    ]
    if cost.mu_squared:
        positions.append(Mixture((math.sqrt(cost.mu_squared),), (1.0,), 1))
    return [*positions, *cost.mixtures]


def _window(parts: tuple[LossDistribution, ...], counts: list[int]) -> tuple[int, int]:
    """Grid indices outside which the sum has less than _TAIL of its mass, by Chernoff's bound."""
    supports, variance, least, most = [], 1.0, 0, 0
    for part, count in zip(parts, counts, strict=True):
        held = np.flatnonzero(part.masses)
        index, masses = held + part.first, part.masses[held]
        supports.append((index, np.log(masses)))
        variance += count * float(masses @ (index - masses @ index) ** 2)
        least += count * int(index[0])
        most += count * int(index[-1])
    slopes = 8 / math.sqrt(variance) * 2.0 ** np.arange(-9, 2)
    slopes = np.concatenate([slopes, -slopes[-4:]])
    log_moments = sum(
        count * mixture.log_sum_exp(np.outer(slopes, index) + log_masses)
        for (index, log_masses), count in zip(supports, counts, strict=True)
    )
    bounds = (log_moments - math.log(_TAIL)) / slopes
    low = max(least, math.floor(bounds[slopes < 0].max()))
    return low, max(low, min(most, math.ceil(bounds[slopes > 0].min())))


def _compose(parts: tuple[LossDistribution, ...], counts: list[int], grid: float) -> Table:
    low, high = _window(parts, counts)
    size = fft.next_fast_len(high - low + 1, real=True)
    spectrum = np.ones(size // 2 + 1, dtype=complex)
    # Mass above the window wraps round to a low loss, so it is charged as infinite.
    infinite = _TAIL
    for part, count in zip(parts, counts, strict=True):
        folded = np.bincount((part.first + np.arange(len(part.masses))) % size, part.masses, size)
        spectrum *= fft.rfft(folded) ** count
        infinite += count * (part.infinite + ROUND_OFF)
    masses = np.roll(fft.irfft(spectrum, size), -low).clip(min=0)
    # δ(εᵢ) = e⁻ʰ·δ(εᵢ₊₁) + (1 − e⁻ʰ)·P(loss > εᵢ), which cancels nothing.
    above = np.append(0, np.cumsum(masses[:0:-1]))
    deltas = signal.lfilter([-math.expm1(-grid)], [1, -math.exp(-grid)], above)[::-1]
    return Table(low, grid, np.minimum(deltas + infinite, 1.0))
