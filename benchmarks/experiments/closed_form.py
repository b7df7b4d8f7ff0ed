"""The noise that mean estimation needs at (ε, δ), from the Gaussian's profile and not dpmerge.

Variances are in units of the squared sensitivity.
"""

import math
from collections.abc import Sequence
from itertools import permutations

from scipy import optimize
from scipy.special import ndtr

DELTA = 1e-5


def profile(sigma: float, epsilon: float) -> float:
    """δ(ε) of one Gaussian release."""
    half, drift = 0.5 / sigma, epsilon * sigma
    return ndtr(half - drift) - math.exp(epsilon) * ndtr(-half - drift)


def lc_variance(sigmas: Sequence[float], epsilon: float) -> float:
    """An average is one Gaussian, and inverse-variance weights give the least noise of any."""
    needed = optimize.brentq(lambda sigma: profile(sigma, epsilon) - DELTA, 1e-2, 1e4)
    return max(needed**2, 1 / sum(sigma**-2 for sigma in sigmas))


def rs_variance(sigmas: Sequence[float], epsilon: float) -> float:
    """The best draw is between one model within δ and one over it, and spends δ exactly."""
    options = [sigma**2 for sigma in sigmas if profile(sigma, epsilon) <= DELTA]
    for safe, bold in permutations(sigmas, 2):
        under, over = profile(safe, epsilon), profile(bold, epsilon)
        if under <= DELTA < over:
            chance = (DELTA - under) / (over - under)
            options.append((1 - chance) * safe**2 + chance * bold**2)
    return min(options)
