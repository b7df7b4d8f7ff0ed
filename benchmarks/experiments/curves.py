"""The ways to price a merge, and the weights between two ends that meet a target ε."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

import dpmerge

Vector = NDArray[np.float64]


class Basis(NamedTuple):
    label: str
    method: str
    figure: str

    def epsilon(self, evaluation: dpmerge.Evaluation, accountant: str = "epsilon") -> float:
        return getattr(getattr(evaluation, self.figure), accountant)


RS = Basis("RS", "rs", "certified")
LC = Basis("LC, certified", "lc", "certified")
STEPWISE = Basis("LC, step-wise", "lc", "stepwise")
BASES = (RS, LC, STEPWISE)
ACCOUNTANTS = ("pld", "rdp")


def reach(
    portfolio: dpmerge.Portfolio,
    basis: Basis,
    ends: tuple[Vector, Vector],
    target: float,
    accountant: str = "epsilon",
) -> tuple[Vector, float] | None:
    """The weights furthest from the first end whose ε is within `target`, and that ε."""

    def at(share: float) -> tuple[Vector, float]:
        weights = (1 - share) * ends[0] + share * ends[1]
        evaluation = dpmerge.account(portfolio, dpmerge.Merge(basis.method, weights))
        return weights, basis.epsilon(evaluation, accountant)

    if (last := at(1))[1] <= target:
        return last
    if (best := at(0))[1] > target:
        return None
    # RS's ε follows the logarithm of a weight, so the bisection is over log odds.
    low, high = -25.0, 25.0
    while high - low > 1e-3:
        middle = (low + high) / 2
        if (found := at(expit(middle)))[1] <= target:
            low, best = middle, found
        else:
            high = middle
    return best
