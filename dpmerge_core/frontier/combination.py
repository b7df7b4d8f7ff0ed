"""The LC frontier: a sweep over subsets and weights, each average measured on validation data."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations, pairwise

from dpmerge_core import merge as merging
from dpmerge_core import progress
from dpmerge_core.accounting.figures import Figure
from dpmerge_core.evaluation import score_of
from dpmerge_core.frontier import Point, pareto
from dpmerge_core.merge import Merge
from dpmerge_core.messages import InputError
from dpmerge_core.models import Unscorable, compatibility
from dpmerge_core.models.scoring import Scorer
from dpmerge_core.portfolio.values import Model

_MOST_CANDIDATES = 220
# Multiplications that a sweep may spend: a few seconds.
_WORK = 4e10
_ALL_SUBSETS_UP_TO = 6


class Combination:
    def __init__(self, scorer: Scorer, delta: float) -> None:
        self.portfolio, self.delta = scorer.portfolio, delta
        self.accuracies: dict[Merge, float] = {}
        singles = {m: s for m, s in scorer.singles().items() if merging.own_figure(m, delta).finite}
        merges = [merging.merge_of(self.portfolio, "lc", {model: 1.0}) for model in singles]
        for group in _averageable_groups(
            [m for m, s in singles.items() if s.influence is not None]
        ):
            group.sort(key=lambda model: merging.own_figure(model, delta).epsilon or 0.0)
            merges += [
                merging.merge_of(self.portfolio, "lc", weights)
                for weights in _candidates(
                    group, [singles[m].value for m in group], _budget(scorer, group[0])
                )
            ]
        merges = list(dict.fromkeys(merges))
        self.certified: dict[Merge, Figure] = {}
        by_subset: dict[tuple[Model, ...], Figure] = {}
        for merge in progress.track(merges, "Measuring averages for the frontier…"):
            models, weights = merge.chosen(self.portfolio)
            if models not in by_subset or merging.one_shot_terms(models, weights):
                by_subset[models] = merging.certified_figure(self.portfolio, merge, delta)
            if by_subset[models].finite:
                try:
                    self.accuracies[merge] = score_of(scorer, merge).value
                except Unscorable:
                    continue
                self.certified[merge] = by_subset[models]

    @cached_property
    def stepwise(self) -> dict[Merge, Figure]:
        """Where a merge has no step-wise figure, its certified one stands in."""
        found = {}
        for merge, certified in self.certified.items():
            figure = merging.stepwise_figure(self.portfolio, merge, certified, self.delta)
            found[merge] = certified if figure.epsilon is None else figure
        return found

    def frontier(self, basis: str, accountant: str = "epsilon") -> list[Point]:
        """`accountant` is 'pld', 'rdp', or 'epsilon' for the smaller of the two."""
        figures = self.stepwise if basis == "stepwise" else self.certified
        return pareto(
            Point(epsilon, self.accuracies[merge], merge)
            for merge, figure in figures.items()
            if (epsilon := getattr(figure, accountant)) is not None
        )


def _averageable_groups(models: Sequence[Model]) -> list[list[Model]]:
    groups: list[list[Model]] = []
    for model in models:
        for group in groups:
            try:
                compatibility.check_averageable([*group, model])
            except InputError:
                continue
            group.append(model)
            break
        else:
            groups.append([model])
    return [group for group in groups if len(group) > 1]


def _budget(scorer: Scorer, model: Model) -> int:
    assert model.checkpoint and scorer.validation
    size = sum(math.prod(tensor.shape) for tensor in model.checkpoint.tensors.values())
    return min(_MOST_CANDIDATES, int(_WORK / (size * (len(scorer.validation.x) + 50))))


def _candidates(
    models: list[Model], accuracies: list[float], budget: int
) -> Iterator[dict[Model, float]]:
    """Equal weights on subsets, then the finest grid on the simplex that the budget allows."""
    count = len(models)
    if count <= _ALL_SUBSETS_UP_TO and 2**count <= max(budget, 8):
        subsets = [s for size in range(2, count + 1) for s in combinations(range(count), size)]
    else:
        # The most private few, the most accurate few, and neighbours in ε.
        best = sorted(range(count), key=lambda index: -accuracies[index])
        sizes = [
            size for size in range(2, count + 1) if size <= 8 or size % 8 == 0 or size == count
        ]
        subsets = [tuple(order[:size]) for size in sizes for order in (list(range(count)), best)]
        subsets += [tuple(range(at, at + n)) for n in (2, 3) for at in range(count - n + 1)]
        subsets = subsets[: max(budget, 8)]
    yield from ({models[index]: 1.0 for index in subset} for subset in subsets)
    left = budget - len(subsets)
    parts = max((p for p in range(1, 41) if math.comb(p + count - 1, count - 1) <= left), default=1)
    for bars in combinations(range(parts + count - 1), count - 1):
        shares = [b - a - 1 for a, b in pairwise((-1, *bars, parts + count - 1))]
        yield dict(zip(models, map(float, shares), strict=True))
