"""Accuracy, balanced accuracy, AUC and RMSE, each with every row's influence on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from dpmerge_core.scoring import Unscorable
from dpmerge_core.scoring.scores import Score


@dataclass(frozen=True, eq=False)
class Predictions:
    outputs: NDArray[np.float32]
    truth: NDArray[Any]  # each row's class, or under regression its value
    classes: list[str]  # empty under regression
    note: str = ""

    @property
    def correct(self) -> NDArray[np.bool_]:
        if not self.classes:
            raise Unscorable("The labels are quantities, so there is only an RMSE.")
        one_logit = self.outputs.shape[1] == 1
        return self.truth == (self.outputs[:, 0] > 0 if one_logit else self.outputs.argmax(axis=1))

    def part(self, rows: NDArray[Any]) -> "Predictions":
        return Predictions(self.outputs[rows], self.truth[rows], self.classes)

    def rough_merit(self) -> float:
        return (accuracy if self.classes else rmse)(self).value


def accuracy(found: Predictions) -> Score:
    correct = found.correct
    return Score(float(correct.mean()), correct.astype(np.float32))


def balanced_accuracy(found: Predictions) -> Score:
    """The mean over the classes that occur of the share that is right."""
    correct, sizes = found.correct, np.bincount(found.truth)
    recalls = np.bincount(found.truth, correct) / np.maximum(sizes, 1)
    present = np.count_nonzero(sizes)
    pull = (correct - recalls[found.truth]) * len(correct) / (present * sizes[found.truth])
    return Score(float(recalls.sum() / present), pull.astype(np.float32))


def auc(found: Predictions) -> Score:
    """For several classes, the mean of each against the rest. The influence is DeLong's."""
    outputs = found.outputs.astype(float)
    present = np.unique(found.truth if found.classes else [])
    if len(present) < 2:
        raise Unscorable("An AUC needs validation examples of two classes or more.")
    if len(found.classes) == 2:
        margin = outputs[:, 0] if outputs.shape[1] == 1 else outputs[:, 1] - outputs[:, 0]
        pairs = [(margin, found.truth == 1)]
    else:
        logs = special.log_softmax(outputs, axis=1)
        pairs = [(logs[:, at], found.truth == at) for at in present]
    total, pull = 0.0, np.zeros(len(outputs))
    for values, positive in pairs:
        beats = _share_below(values[~positive], values[positive])
        beaten = 1 - _share_below(values[positive], values[~positive])
        total += beats.mean()
        pull[positive] += (beats - beats.mean()) / positive.mean()
        pull[~positive] += (beaten - beats.mean()) / (1 - positive.mean())
    return Score(float(total / len(pairs)), (pull / len(pairs)).astype(np.float32))


def _share_below(others: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    ordered = np.sort(others)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (
        2 * len(ordered)
    )


def rmse(found: Predictions) -> Score:
    """Negated, so that a higher score is always the better one."""
    if found.classes:
        raise Unscorable("An RMSE needs one output, and labels that are quantities.")
    squares = (found.outputs[:, 0].astype(float) - found.truth) ** 2
    root = math.sqrt(squares.mean())
    return Score(-root, (-squares / (2 * root or 1)).astype(np.float32))


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    meaning: str
    of: Callable[[Predictions], Score]
    percent: bool = True
    sign: int = 1

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.percent else f"{self.sign * value:#.4g}".rstrip(".")

    def least_gain(self, score: float) -> float:
        """A gain below this earns no ε: 0.1 points, or a thousandth of an error."""
        return 0.001 * (1 if self.sign > 0 else abs(score))

    def as_good_as(self, score: float) -> float:
        """The least score that `score` does not beat by the least gain."""
        return score - self.least_gain(score) * (1 - 1e-6)

    def show_size(self, difference: float) -> str:
        """Percentage points, or the metric's own unit."""
        return f"{100 * abs(difference):.1f}" if self.percent else f"{abs(difference):.2g}"

    def show_gain(self, gain: Score) -> str:
        margin = "" if gain.margin is None else f" ± {self.show_size(gain.margin)}"
        return f"{'−' if self.sign * gain.value < 0 else '+'}{self.show_size(gain.value)}{margin}"

    def interval(self, score: Score) -> tuple[float, float] | None:
        """The 95% interval. For accuracy it is Wilson's, which holds for small groups too."""
        if score.influence is None or score.margin is None:
            return None
        low, high = score.value - score.margin, score.value + score.margin
        if self.of is accuracy:
            share, extra = min(max(score.value, 0), 1), 1.96**2 / len(score.influence)
            half = math.sqrt(extra * share * (1 - share) + extra**2 / 4)
            low, high = ((share + extra / 2 + side * half) / (1 + extra) for side in (-1, 1))
        return (max(low, 0.0), min(high, 1.0)) if self.sign > 0 else (low, min(high, 0.0))

    def show_interval(self, score: Score) -> str:
        ends = self.interval(score)
        return " to ".join(map(self.show, ends[:: self.sign])) if ends else "from the table"


METRICS = {
    metric.key: metric
    for metric in (
        Metric(
            "accuracy", "Accuracy", "The share of validation examples that it gets right.", accuracy
        ),
        Metric(
            "balanced_accuracy",
            "Balanced accuracy",
            "Accuracy with every class counted equally, however rare.",
            balanced_accuracy,
        ),
        Metric(
            "auc",
            "AUC",
            "The chance that it ranks an example of a class above one of another. 0.5 is guessing.",
            auc,
            percent=False,
        ),
        Metric(
            "rmse",
            "RMSE",
            "The typical size of its error, in the label's unit. Lower is better.",
            rmse,
            percent=False,
            sign=-1,
        ),
    )
}
