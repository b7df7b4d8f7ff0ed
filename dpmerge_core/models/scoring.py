"""Scores single models and averages on the validation data, and remembers the results."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from dpmerge_core.messages import InputError
from dpmerge_core.models import Unscorable
from dpmerge_core.models.scores import Score
from dpmerge_core.portfolio.validation import Validation
from dpmerge_core.portfolio.values import Model, Portfolio

if TYPE_CHECKING:
    from dpmerge_core.models.runner import Runner


class Scorer:
    def __init__(self, portfolio: Portfolio, validation: Validation | None) -> None:
        self.portfolio, self.validation = portfolio, validation
        self._runner: Runner | None = None
        self._singles: dict[Model, Score | Unscorable] = {}
        self.average = lru_cache(maxsize=8)(self._average)

    def runner(self, models: Sequence[Model]) -> "Runner":
        if missing := [model.name for model in models if not model.file]:
            raise Unscorable(f"{missing[0]} has no checkpoint file.")
        if self.validation is None:
            raise Unscorable("There is no validation data.")
        if self._runner is None:
            from dpmerge_core.models.runner import Runner

            self._runner = Runner(self.portfolio, self.validation)
        return self._runner

    def single(self, model: Model) -> Score:
        """Measured where it can be; else the table's own figure."""
        if model not in self._singles:
            try:
                self._singles[model] = self._average((model,), (1.0,))
            except Unscorable as reason:
                stated = model.fields.get("accuracy")
                self._singles[model] = reason if stated is None else Score(stated)
        if isinstance(found := self._singles[model], Unscorable):
            raise Unscorable(*found.args)
        return found

    def singles(self) -> dict[Model, Score]:
        """The models that have a score."""
        found = {}
        for model in self.portfolio.models:
            try:
                found[model] = self.single(model)
            except (Unscorable, InputError):
                continue
        return found

    def _average(self, models: tuple[Model, ...], weights: tuple[float, ...]) -> Score:
        correct = self.runner(models).correct(models, weights)
        return Score(float(correct.mean()), correct.astype(np.float32))


@lru_cache(maxsize=4)
def scorer_for(portfolio: Portfolio, validation: Validation | None) -> Scorer:
    return Scorer(portfolio, validation)
