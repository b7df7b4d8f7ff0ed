"""What three models can reach between their own ε's, on each basis."""

from collections.abc import Callable
from itertools import combinations

import numpy as np
from curves import ACCOUNTANTS, BASES, Basis, Vector, reach
from scipy.special import expit

import dpmerge

Accuracy = Callable[[dpmerge.Merge], float]
_CORNERS = np.eye(3)
_PARTS = 12


def survey(portfolio: dpmerge.Portfolio) -> list[dpmerge.Evaluation]:
    """LC on a grid over the simplex, and RS along its edges, where the best chances lie."""
    merges = [
        dpmerge.Merge("lc", (a, b, _PARTS - a - b))
        for a in range(_PARTS + 1)
        for b in range(_PARTS + 1 - a)
    ]
    merges += [dpmerge.Merge("rs", corner) for corner in _CORNERS]
    merges += [
        dpmerge.Merge("rs", (1 - share) * first + share * second)
        for first, second in combinations(_CORNERS, 2)
        for share in expit(np.linspace(-6, 4, 51))
    ]
    return [dpmerge.account(portfolio, merge) for merge in merges]


def trace(
    merges: list[dpmerge.Evaluation], epsilons: Vector, choose: Accuracy, report: Accuracy
) -> dict[tuple[Basis, str], Vector]:
    """At each ε, what `report` says of the merge within it that `choose` likes best."""

    def best(basis: Basis, accountant: str, limit: float) -> float:
        within = [
            found.merge
            for found in merges
            if found.merge.method == basis.method and basis.epsilon(found, accountant) <= limit
        ]
        return report(max(within, key=choose)) if within else np.nan

    return {
        (basis, accountant): np.array([best(basis, accountant, limit) for limit in epsilons])
        for basis in BASES
        for accountant in ACCOUNTANTS
    }


def pld_over_rdp(merges: list[dpmerge.Evaluation]) -> list[float]:
    return [
        basis.epsilon(found, "pld") / basis.epsilon(found, "rdp")
        for basis in BASES
        for found in merges
        if found.merge.method == basis.method
    ]


def widest_miss(portfolio: dpmerge.Portfolio, basis: Basis, low: float, high: float) -> float:
    """The largest share of a target that no pair's weights can spend: 0 if ε is continuous."""
    misses = []
    for target in np.geomspace(low, high, 12)[1:-1]:
        found = [reach(portfolio, basis, ends, target) for ends in combinations(_CORNERS, 2)]
        misses.append(1 - max(epsilon for _, epsilon in filter(None, found)) / target)
    return max(misses)
