"""The best random selection at a given ε.

With one constraint, the linear programme's optimum mixes at most two models, so the pairs are
solved in closed form and no solver's tolerance enters. The constraint is the larger direction's.
"""

from itertools import pairwise

import numpy as np

from dpmerge_core import merge as merging
from dpmerge_core.accounting import figures, pld, rdp
from dpmerge_core.accounting.cost import cost_of
from dpmerge_core.accounting.profiles import Floats
from dpmerge_core.frontier import Point, pareto
from dpmerge_core.merge import Merge
from dpmerge_core.models.scoring import Scorer

_POINTS = 80
# Leaves room for the export's second opinion.
_MARGIN = 1 - 2e-4


class Selection:
    def __init__(self, scorer: Scorer, delta: float) -> None:
        self.portfolio, self.delta = scorer.portfolio, delta
        scored = scorer.singles()
        self.own = {m: f for m in scored if (f := merging.own_figure(m, delta)).finite}
        self.accuracies = np.array([scored[model].value for model in self.own])
        self.costs = [cost_of(model.steps) for model in self.own]

    def best(self, epsilon: float, accountant: str) -> Point | None:
        """`accountant` is 'pld' or 'rdp'."""
        alone = (
            np.array([getattr(f, accountant) for f in self.own.values()], dtype=float) <= epsilon
        )
        if not alone.any():
            return None
        weights = np.zeros(len(alone))
        weights[np.where(alone, self.accuracies, -np.inf).argmax()] = 1
        loads = self._pld_loads if accountant == "pld" else self._rdp_loads
        mixed = _best_pair(loads(epsilon * _MARGIN), self.accuracies)
        if mixed @ self.accuracies > weights @ self.accuracies and mixed.any():
            weights = mixed
        merge = merging.merge_of(self.portfolio, "rs", dict(zip(self.own, weights, strict=True)))
        return Point(epsilon, float(weights @ self.accuracies), merge)

    def best_certified(self, epsilon: float) -> Point | None:
        found = [point for name in ("pld", "rdp") if (point := self.best(epsilon, name))]
        checked = [point for point in found if self._holds(point.merge, epsilon)]
        return max(checked, key=lambda point: point.accuracy, default=None)

    def _holds(self, merge: Merge, epsilon: float) -> bool:
        return merging.certified_figure(self.portfolio, merge, self.delta).within(epsilon)

    def frontier(self, accountant: str) -> list[Point]:
        ends = sorted({e for f in self.own.values() if (e := getattr(f, accountant)) is not None})
        sweep = set(ends)
        for low, high in pairwise(ends):
            # The curve is steepest just before each model's own ε.
            shares = np.linspace(0, 1, max(8, _POINTS // len(ends)), endpoint=False) ** 2
            sweep.update((high - (high - low) * shares).tolist())
        return pareto(filter(None, (self.best(epsilon, accountant) for epsilon in sweep)))

    def _pld_loads(self, epsilon: float) -> Floats:
        """Each model's δ at ε, as a share of the δ allowed."""
        deltas = [
            max(pld.profile(cost)(epsilon)) if figures.has_profile(cost, self.delta) else np.inf
            for cost in self.costs
        ]
        return np.array([deltas]) / self.delta

    def _rdp_loads(self, epsilon: float) -> Floats:
        """The same, with a row for each order."""
        none = np.full_like(rdp.ORDERS, np.inf)
        curves = np.array([none if (c := rdp.curve(cost)) is None else c for cost in self.costs])
        with np.errstate(over="ignore"):
            return np.exp((rdp.ORDERS - 1) * (curves - rdp.allowance(epsilon, self.delta))).T


def _best_pair(loads: Floats, accuracies: Floats) -> Floats:
    """The most accurate weights with Σ weightᵢ·loadᵢ ≤ 1 in some row of `loads`; or zeros."""
    weights = np.zeros(len(accuracies))
    safe, risky = loads[:, :, None], loads[:, None, :]
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        share = (1 - safe) / (risky - safe)
        usable = (safe <= 1) & (risky > 1) & (share > 1e-12)
        value = np.where(
            usable, accuracies[:, None] + share * (accuracies - accuracies[:, None]), -np.inf
        )
    if usable.any():
        row, i, j = np.unravel_index(value.argmax(), value.shape)
        weights[i], weights[j] = 1 - share[row, i, j], share[row, i, j]
    return weights
