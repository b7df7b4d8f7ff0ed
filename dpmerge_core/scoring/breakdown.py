"""Scores by class and by subgroup. DP noise often costs small groups most."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpmerge_core.portfolio.model import Model
from dpmerge_core.scoring import scores
from dpmerge_core.scoring.metrics import METRICS, Metric
from dpmerge_core.scoring.scorer import Scorer
from dpmerge_core.scoring.scores import Score


@dataclass(frozen=True)
class Part:
    name: str
    rows: int
    score: Score
    metric: Metric

    def to_json(self) -> dict[str, Any]:
        ends = self.metric.interval(self.score) or ()
        sign = self.metric.sign
        return {
            "name": self.name,
            "rows": self.rows,
            self.metric.key: sign * self.score.value,
            "interval": sorted(sign * end for end in ends),
        }


def breakdown(
    scorer: Scorer, models: tuple[Model, ...], weights: tuple[float, ...], *, lottery: bool, by: str
) -> list[Part]:
    """Accuracy, or under regression RMSE, `by` 'class' or 'group'. Empty where there is none."""
    data = scorer.validation
    if data is None or not set(models) <= scorer.measured().keys():
        return []
    merges: Sequence[tuple[tuple[Model, ...], tuple[float, ...]]] = [(models, weights)]
    if lottery:
        merges = [((model,), (1.0,)) for model in models]
    outcomes = [scorer.predictions(*merge) for merge in merges]
    first = outcomes[0]
    if by == "group" and data.group:
        names, codes = data.groups
    elif by == "class" and first.classes:
        names, codes = first.classes, first.truth
    else:
        return []
    metric = METRICS["accuracy" if first.classes else "rmse"]

    def score(rows: NDArray[Any]) -> Score:
        each = [metric.of(outcome.part(rows)) for outcome in outcomes]
        return scores.expected(each, weights if lottery else [1.0])

    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return [
        Part(name, len(rows), score(rows), metric)
        for name, rows in zip(names, members, strict=False)
        if len(rows)
    ]
