"""Scores single models and averages on the validation data, and remembers the results."""

from collections.abc import Sequence
from contextlib import suppress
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
        self._singles: dict[Model, Score | Unscorable | InputError] = {}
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

    def _measured(self, model: Model) -> Score | Unscorable | InputError:
        if model not in self._singles:
            try:
                self._singles[model] = self._average((model,), (1.0,))
            except (Unscorable, InputError) as reason:
                self._singles[model] = reason.with_traceback(None)
        return self._singles[model]

    def single(self, model: Model) -> Score:
        """Measured where it can be; else the table's own figure."""
        found = self._measured(model)
        if isinstance(found, Score):
            return found
        if isinstance(found, Unscorable) and "accuracy" in model.fields:
            return Score(model.fields["accuracy"])
        raise type(found)(*found.args)

    def singles(self) -> dict[Model, Score]:
        """The models that have a score."""
        found = {}
        for model in self.portfolio.models:
            with suppress(Unscorable, InputError):
                found[model] = self.single(model)
        return found

    def misfits(self) -> list[InputError]:
        """How the validation data fails to fit some of the models."""
        return [e for m in self.portfolio.models if isinstance(e := self._measured(m), InputError)]

    def why_unscored(self) -> list[str]:
        """Why models that have a file cannot be run."""
        files = [model for model in self.portfolio.models if model.file and self.validation]
        reasons = (self._measured(model) for model in files)
        return [f"{r} It keeps its ε and its export." for r in reasons if isinstance(r, Unscorable)]

    def how_run(self, model: Model) -> str:
        return self._runner.notes.get(model, "") if self._runner else ""

    def _average(self, models: tuple[Model, ...], weights: tuple[float, ...]) -> Score:
        correct = self.runner(models).correct(models, weights)
        return Score(float(correct.mean()), correct.astype(np.float32))


@lru_cache(maxsize=4)
def scorer_for(portfolio: Portfolio, validation: Validation | None) -> Scorer:
    return Scorer(portfolio, validation)
