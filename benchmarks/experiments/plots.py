"""The figures. Colour tells the method, and a dashed line is RDP."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from curves import ACCOUNTANTS, LC, RS, STEPWISE, Basis, Vector
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from study import Study

COLOURS = {"lc": "#0072B2", "rs": "#C77700"}
INK = "#222222"


def line(axes: Axes, x: Vector, y: Vector, basis: Basis, accountant: str) -> None:
    axes.plot(
        x, y, "--" if accountant == "rdp" else "-", color=COLOURS[basis.method], linewidth=1.6,
        label=f"{basis.method.upper()}, {accountant.upper()}",
    )  # fmt: skip


def save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#E6E6E6")
        axes.set_axisbelow(True)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def frontiers(studies: Sequence[Study], path: Path) -> None:
    """A row for each study: LC on the certified basis, then on the step-wise one."""
    figure = Figure(figsize=(9, 0.8 + 2.9 * len(studies)), layout="constrained")
    rows = figure.subplots(len(studies), 2, sharey="row", squeeze=False)
    for study, (left, right) in zip(studies, rows, strict=True):
        _panel(left, study, LC)
        _panel(right, study, STEPWISE)
        left.set(xlabel="Certified ε", ylabel="Test accuracy, %")
        right.set(xlabel="Step-wise ε for LC (an estimate), certified ε for the rest")
    save(figure, path)


def _panel(axes: Axes, study: Study, averaging: Basis) -> None:
    trials = study.trials
    for basis in (averaging, RS):
        for accountant in ACCOUNTANTS:
            mean = np.mean([trial.frontiers[basis, accountant] for trial in trials], axis=0)
            line(axes, study.epsilons, 100 * mean, basis, accountant)
    inputs = np.mean([trial.inputs for trial in trials], axis=0)
    retrained = np.mean([list(trial.retrained.values()) for trial in trials], axis=0)
    axes.plot(study.inputs, 100 * inputs, "o", color=INK, label="Inputs")
    axes.plot(study.targets, 100 * retrained, "D", color=INK, fillstyle="none", label="Retrained")
    axes.set_title(study.title, loc="left", fontsize=11)
