"""The best random selection within a limit.

With one constraint, the linear programme's optimum mixes at most two models, so the pairs are
solved in closed form and no solver's tolerance enters. The constraint is the larger direction's.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np

from dpmerge_core.accounting.cost import cost_of
from dpmerge_core.accounting.profiles import Floats
from dpmerge_core.frontier import MARGIN, Point, pareto
from dpmerge_core.frontier.measures import Measure
from dpmerge_core.merging.merge import merge_of
from dpmerge_core.scoring.scorer import Scorer

_POINTS = 80


@lru_cache(maxsize=16)
def singles(scorer: Scorer, measure: Measure) -> list[Point]:
    """Each model that has a score and a finite figure, unmerged."""
    portfolio, found = scorer.portfolio, []
    for model, score in scorer.singles().items():
        merge = merge_of(portfolio, "lc", {model: 1.0})
        found.append(Point(measure.of(portfolio, merge), score.value, merge))
    return [point for point in found if point.price < np.inf]


def best(scorer: Scorer, measure: Measure, limit: float) -> Point | None:
    """Checked by the accountant itself."""
    for margin in (MARGIN, 0.998, 0.0):
        point = _solved(scorer, measure, singles(scorer, measure), limit, margin)
        if point is None:
            return None
        if (price := measure.of(scorer.portfolio, point.merge)) <= limit:
            return Point(price, point.score, point.merge)
    return None


@lru_cache(maxsize=16)
def frontier(scorer: Scorer, measure: Measure) -> list[Point]:
    ends = pareto(singles(scorer, measure))
    sweep = {point.price for point in ends}
    for low, high in pairwise(sorted(sweep)):
        # The curve is steepest just before each model's own ε.
        shares = np.linspace(0, 1, max(6, _POINTS // len(ends)), endpoint=False) ** 2
        sweep.update((high - (high - low) * shares).tolist())
    return pareto(filter(None, (_solved(scorer, measure, ends, at, MARGIN) for at in sweep)))


def _solved(
    scorer: Scorer, measure: Measure, among: Sequence[Point], limit: float, margin: float
) -> Point | None:
    scores, alone = np.array([p.score for p in among]), np.array([p.price <= limit for p in among])
    if not alone.any():
        return None
    models = [point.merge.chosen(scorer.portfolio)[0][0] for point in among]
    weights = np.zeros(len(among))
    weights[np.where(alone, scores, -np.inf).argmax()] = 1
    if limit * margin:
        mixed = _best_pair(
            measure.loads([cost_of(m.steps) for m in models], limit * margin), scores
        )
        weights = mixed if mixed.any() and mixed @ scores > weights @ scores else weights
    merge = merge_of(scorer.portfolio, "rs", dict(zip(models, weights, strict=True)))
    return Point(limit, float(weights @ scores), merge)


def _best_pair(loads: Floats, scores: Floats) -> Floats:
    """The best weights with Σ weightᵢ·loadᵢ ≤ 1 in some row of `loads`; or zeros."""
    weights = np.zeros(len(scores))
    loads = loads[(loads <= 1).any(axis=1)]
    safe, risky = loads[:, :, None], loads[:, None, :]
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        share = (1 - safe) / (risky - safe)
        usable = (safe <= 1) & (risky > 1) & (share > 1e-12)
        value = np.where(usable, scores[:, None] + share * (scores - scores[:, None]), -np.inf)
    if usable.any():
        row, i, j = np.unravel_index(value.argmax(), value.shape)
        weights[i], weights[j] = 1 - share[row, i, j], share[row, i, j]
    return weights


def forget() -> None:
    singles.cache_clear()
    frontier.cache_clear()
