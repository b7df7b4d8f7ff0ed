"""The PLD accountant in numpy: dp-accounting's method, fast enough for a slider."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import fft, signal

from dpmerge_core.accounting import mixture, profiles
from dpmerge_core.accounting.cost import Cost
from dpmerge_core.accounting.mixture import Losses
from dpmerge_core.accounting.profiles import Floats, Profile, Table
from dpmerge_core.common import progress

# The FFT's round-off moves δ by about a tenth of this for each step, with either sign.
ROUND_OFF = 1e-15
_TAIL = 1e-16
# A grid is made coarser to keep to the first, unless that would cost over 0.1% of ε.
_USUAL_POINTS = 2**19
_MOST_POINTS = 2**22
_MOST_POINTS_IN_ALL = 2**28
# A table keeps every grid point up to this one, and then a spacing of this share of ε.
_KNOTS = 4000

_losses = lru_cache(maxsize=128)(mixture.losses)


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
    counts, means, variances, widest = [], [], [], 0.0
    for position in cost.positions:
        part = _losses(position)[0]
        counts.append(position.count)
        # Equal to the mean, and free of its cancellation.
        means.append(part.masses @ (part.values + np.expm1(-part.values)))
        variances.append(part.masses @ (part.values - means[-1]) ** 2)
        widest = max(widest, part.values[-1] - part.values[0])
    accurate = 0.05 * math.sqrt(max(np.average(means, weights=counts), 0))
    width = 18 * math.sqrt(np.dot(counts, variances)) + widest
    most = min(_MOST_POINTS, _MOST_POINTS_IN_ALL // len(counts))
    grid = max(np.clip(width / _USUAL_POINTS, accurate, 2 * accurate), width / most, 1e-9)
    return float(f"{grid:.2g}")


@lru_cache(maxsize=256)
def profile(cost: Cost) -> Profile:
    """The privacy profile of everything in `cost` but its ρ, which has none."""
    if cost.unbounded:
        return profiles.no_privacy
    grid = grid_for(cost)
    if grid is None:
        return profiles.with_claims(profiles.gaussian(math.sqrt(cost.mu_squared)), cost.claims)
    counts = [position.count for position in cost.positions]
    remove, add = zip(*map(_losses, cost.positions), strict=True)
    composed = profiles.tabulated(_compose(remove, counts, grid), _compose(add, counts, grid))
    return profiles.with_claims(composed, cost.claims)


def _window(parts: Sequence[Losses], counts: Sequence[int], grid: float) -> tuple[int, int]:
    """Grid indices outside which the sum has less than _TAIL of its mass, by Chernoff's bound."""
    variance, least, most = 1.0, 0, 0
    for part, count in zip(parts, counts, strict=True):
        index, masses = part.on_grid(grid)
        variance += count * float(masses @ (index - masses @ index) ** 2)
        least += count * int(index[0])
        most += count * int(index[-1])
    # Heavy tails need the gentle slopes.
    steepest = 16 / math.sqrt(variance)
    gentlest = min(
        steepest / 16, 8 / max(part.values[-1] - part.values[0] + grid for part in parts) * grid
    )
    slopes = np.append(np.geomspace(gentlest, steepest, 12), -np.geomspace(gentlest, steepest, 6))
    log_moments = np.zeros(len(slopes))
    for part, count in zip(parts, counts, strict=True):
        index, masses = part.on_grid(grid)
        held = masses > 0
        terms = np.outer(slopes, index[held]) + np.log(masses[held])
        log_moments += count * mixture.log_sum_exp(terms)
    bounds = (log_moments - math.log(_TAIL)) / slopes
    low = max(least, math.floor(bounds[slopes < 0].max()))
    return low, max(low + 1, min(most, math.ceil(bounds[slopes > 0].min())))


def _compose(parts: Sequence[Losses], counts: Sequence[int], grid: float) -> Table:
    low, high = _window(parts, counts, grid)
    size = fft.next_fast_len(high - low + 1, real=True)
    # Only the frequencies that have not died out are multiplied further.
    alive, product = np.arange(size // 2 + 1), np.ones(1, dtype=complex)
    # Mass above the window wraps round to a low loss, so it is charged as infinite.
    infinite = _TAIL
    for at in progress.track(range(len(parts)), "Composing the steps…"):
        index, masses = parts[at].on_grid(grid)
        factor = fft.rfft(np.bincount(index.astype(np.int64) % size, masses, size))[alive]
        keep = np.abs(product) * np.abs(factor) ** counts[at] > 1e-30
        product = np.broadcast_to(product, keep.shape)[keep] * factor[keep] ** counts[at]
        alive = alive[keep]
        infinite += counts[at] * (parts[at].infinite + ROUND_OFF)
    spectrum = np.zeros(size // 2 + 1, dtype=complex)
    spectrum[alive] = product
    masses = np.roll(fft.irfft(spectrum, size), -low).clip(min=0)
    # δ(εᵢ) = e⁻ʰ·δ(εᵢ₊₁) + (1 − e⁻ʰ)·P(loss > εᵢ), which cancels nothing.
    above = np.append(0, np.cumsum(masses[:0:-1]))
    deltas = signal.lfilter([-math.expm1(-grid)], [1, -math.exp(-grid)], above)[::-1]
    knots = _knots(low, low + size - 1)
    return Table(knots * grid, np.minimum(deltas[knots.astype(np.int64) - low] + infinite, 1.0))


def _knots(low: int, high: int) -> Floats:
    """Leaving points out only rounds up, and keeps a table small."""
    if high - low < 2 * _KNOTS:
        return np.arange(low, high + 1, dtype=float)
    first, last = np.arcsinh(np.array([low, high]) / _KNOTS)
    inner = _KNOTS * np.sinh(np.linspace(first, last, max(2048, int((last - first) * _KNOTS))))
    return np.unique(np.concatenate([[low, high], inner.round().clip(low, high)]))
