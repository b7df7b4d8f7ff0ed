"""Where a plan's checkpoints fall, and how far the weights move between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dpmerge_core.training.plan_noise import LEAST_SHARE, MOST_SHARE, gaussian_mu

# Neighbouring checkpoints differ by at most 5% in ε, wherever calibration leaves each of them.
_WIDEST_RATIO = 1.05 * LEAST_SHARE / MOST_SHARE
_ADAM_BETA_2 = 0.999


@dataclass(frozen=True)
class Constants:
    """μ is a prefix's Gaussian-DP parameter, and its travel is the sum of its learning rates."""

    travel_share: float = 1.0  # of a plain run's travel, at the ε where its rate was tuned
    travel_power: float = 1.05  # travel grows as μ to this power
    steps_power: float = 0.5  # and the steps taken, to this one


CONSTANTS = Constants()  # chosen by benchmarks/experiments/planned_constants.py


def checkpoints_needed(low: float, high: float) -> int:
    return 1 + math.ceil(math.log(high / low) / math.log(_WIDEST_RATIO))


def lengths(targets: Sequence[float], delta: float, steps: int, constants: Constants) -> list[int]:
    """The steps of each stage: at least one, and `steps` in all."""
    mus = np.array([gaussian_mu(target, delta) for target in targets])
    shares = np.diff((mus / mus[-1]) ** constants.steps_power, prepend=0)
    # Rounding each stage, and not each end, keeps the lengths and so σ from zigzagging.
    later = [max(1, round(share * steps)) for share in shares[1:].tolist()]
    while steps - sum(later) < max(1, shares[0] * steps / 2) and max(later) > 1:
        later[later.index(max(later))] -= 1
    return [steps - sum(later), *later]


def learning_rates(
    targets: Sequence[float], delta: float, stage_steps: Sequence[int], learning_rate: float,
    tuned_at: float, constants: Constants,
) -> list[float]:  # fmt: skip
    mus = np.array([gaussian_mu(target, delta) for target in targets])
    at_tuned = constants.travel_share * learning_rate * sum(stage_steps)
    travel = at_tuned * (mus / gaussian_mu(tuned_at, delta)) ** constants.travel_power
    return (np.diff(travel, prepend=0) / stage_steps).tolist()


def adam_divisors(sigmas: Sequence[float], stage_steps: Sequence[int]) -> list[float]:
    """What Adam divides each stage's steps by, in units of σ, where noise swamps the gradient.

    That is the root of its running mean of σ², taken at the middle of the stage.
    """
    divisors, squares, weight = [], 0.0, 0.0
    for sigma, steps in zip(sigmas, stage_steps, strict=True):
        kept = _ADAM_BETA_2 ** (steps / 2)
        for is_middle in (True, False):
            squares, weight = kept * squares + (1 - kept) * sigma**2, kept * weight + 1 - kept
            if is_middle:
                divisors.append(math.sqrt(squares / weight))
    return divisors
