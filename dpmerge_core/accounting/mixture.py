"""The privacy loss of one position: a mixture of shifted Gaussians against N(0, 1)."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpmerge_core.accounting.cost import Mixture
from dpmerge_core.accounting.profiles import Floats

# A Gaussian has 1e-17 of its mass beyond this. That mass is charged in full.
_REACH = 8.5
_LONGEST_INTEGRAL = 400.0
_BLOCK = 2**20


@dataclass(frozen=True, eq=False)
class LossDistribution:
    """masses[i] is the chance of a privacy loss of (first + i)·grid."""

    first: int
    masses: Floats
    infinite: float


def log_sum_exp(terms: Floats) -> Floats:
    """Over the last axis. scipy's checks cost more than the sum at these sizes."""
    top = terms.max(axis=-1)
    return top + np.log(np.exp(terms - top[..., None]).sum(axis=-1))


def _blocks(x: Floats, mixture: Mixture) -> list[Floats]:
    return np.array_split(x, 1 + len(x) * len(mixture.shifts) // _BLOCK)


def _loss_and_slope(mixture: Mixture, x: Floats) -> tuple[Floats, Floats]:
    """The log likelihood ratio at x, which is convex and increasing, and its derivative."""
    shifts = np.array(mixture.shifts)
    offsets = np.log(mixture.chances) - shifts**2 / 2
    losses, slopes = [], []
    for block in _blocks(x, mixture):
        terms = np.outer(shifts, block) + offsets[:, None]
        top = terms.max(axis=0)
        terms = np.exp(terms - top)
        total = terms.sum(axis=0)
        losses.append(top + np.log(total))
        slopes.append(shifts @ terms / total)
    return np.concatenate(losses), np.concatenate(slopes)


def _samples(mixture: Mixture) -> Floats:
    return np.linspace(-_REACH, max(mixture.shifts) + _REACH, 513)


def moments(mixture: Mixture) -> tuple[float, float, float]:
    """Rough mean, variance and range of the loss. They choose the grid, and bound nothing."""
    x = _samples(mixture)
    loss, _ = _loss_and_slope(mixture, x)
    density = special.softmax(loss - x**2 / 2)
    mean = float(density @ loss)
    return max(mean, 0.0), float(density @ (loss - mean) ** 2), float(loss[-1] - loss[0])


def _thresholds(mixture: Mixture, grid: float) -> tuple[int, Floats]:
    """The index of the lowest grid loss, and the x at which the loss crosses each one."""
    samples = _samples(mixture)
    sampled, _ = _loss_and_slope(mixture, samples)
    first = math.floor(sampled[0] / grid)
    last = max(first + 1, math.ceil(sampled[-1] / grid))
    wanted = np.arange(first + 1, last) * grid
    # Newton's method, kept inside the two samples that bracket each root.
    above = np.searchsorted(sampled, wanted).clip(1, len(samples) - 1)
    x = np.interp(wanted, sampled, samples)
    for _ in range(40 if len(x) else 0):
        loss, slope = _loss_and_slope(mixture, x)
        if np.all(np.abs(loss - wanted) <= 1e-9 * grid + 1e-14 * (1 + np.abs(wanted))):
            break
        x = (x - (loss - wanted) / np.maximum(slope, 1e-300)).clip(
            samples[above - 1], samples[above]
        )
    return first, np.maximum.accumulate(np.concatenate([samples[:1], x, samples[-1:]]))


def _between(edges: Floats) -> Floats:
    """Standard normal mass between neighbouring edges, taken from the nearer tail."""
    tails = special.ndtr(-np.abs(edges))
    low, high = tails[..., :-1], tails[..., 1:]
    straddles = (edges[..., :-1] < 0) & (edges[..., 1:] >= 0)
    return np.where(straddles, 1 - low - high, np.abs(high - low))


def discretise(mixture: Mixture, grid: float) -> tuple[LossDistribution, LossDistribution]:
    """The pessimistic connect-the-dots PLD (Doroshenko et al., 2022), to remove and to add.

    Each cell's mass goes to its two ends, in the shares that keep its mass under both
    distributions. Merging the ends again is post-processing, so the result dominates.
    """
    first, x = _thresholds(mixture, grid)
    shifts, chances = np.array(mixture.shifts), np.array(mixture.chances)
    losses = (first + np.arange(len(x))) * grid
    present = np.zeros(len(x) - 1)
    for part in np.array_split(np.arange(len(shifts)), 1 + len(x) * len(shifts) // _BLOCK):
        present += chances[part] @ _between(x - shifts[part, None])
    absent = _between(x)
    # Where the absent mass underflows, this sends the whole cell to its upper end.
    scaled = np.exp(np.minimum(losses[:-1], 700)) * absent
    upper = ((present - scaled) / -math.expm1(-grid)).clip(0, present)
    upper_absent = np.minimum(upper * np.exp(np.minimum(-losses[1:], 700)), absent)

    remove = np.append(present - upper, 0) + np.append(0, upper)
    remove[1] += chances @ special.ndtr(x[0] - shifts)
    add = np.append(absent - upper_absent, 0) + np.append(0, upper_absent)
    add[-2] += special.ndtr(-x[-1])
    return (
        LossDistribution(first, remove, float(chances @ special.ndtr(shifts - x[-1]))),
        LossDistribution(-(first + len(x) - 1), add[::-1], float(special.ndtr(x[0]))),
    )


def renyi(mixture: Mixture, orders: Floats) -> Floats:
    """One position's RDP, the larger direction, by the trapezoid rule in log space."""
    shifts = np.array(mixture.shifts)
    largest = shifts.max()
    # Minkowski's inequality: nearly tight at the orders whose integral would be too long.
    terms = np.log(mixture.chances) + np.outer(orders - 1, shifts**2 / 2)
    log_moments = orders * log_sum_exp(terms)
    near = orders * largest <= _LONGEST_INTEGRAL
    if near.any():
        alpha = orders[near][:, None]
        reach = alpha.max() * largest + 15
        x = np.arange(-reach, reach, np.clip(0.4 / largest, 0.05, 0.4))
        loss, _ = _loss_and_slope(mixture, x)
        log_density = -(x**2) / 2 - log_sum_exp(-(x**2) / 2)
        log_moments[near] = np.maximum(
            log_sum_exp(alpha * loss + log_density), log_sum_exp((1 - alpha) * loss + log_density)
        )
    return (np.maximum(log_moments, 0) + 1e-14) / (orders - 1)
