"""The calls that the command line and the `dpmerge` package share."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from dpmerge_core.accounting.figures import DEFAULT_DELTA
from dpmerge_core.evaluation import Evaluation, evaluate
from dpmerge_core.merge import Merge
from dpmerge_core.portfolio.validation import Validation
from dpmerge_core.portfolio.values import Portfolio
from dpmerge_core.release import export as exporting
from dpmerge_core.release.export import Release
from dpmerge_core.release.plan import history_warnings


def account(
    portfolio: Portfolio,
    merge: Merge,
    *,
    delta: float = DEFAULT_DELTA,
    validation: Validation | None = None,
) -> Evaluation:
    """The merge's ε and accuracy, with their warnings and assumptions. It releases nothing."""
    evaluation = evaluate(portfolio, merge, delta=delta, validation=validation)
    return replace(evaluation, warnings=(*evaluation.warnings, *history_warnings(evaluation)))


def export(
    portfolio: Portfolio,
    merge: Merge,
    out: str | os.PathLike[str],
    *,
    epsilon: float | None = None,
    delta: float = DEFAULT_DELTA,
    validation: Validation | None = None,
    acknowledge: Collection[str] = (),
) -> Release:
    """Writes the merged model and its certificate to the folder `out`.

    Raises Refused if the merge misses the target `epsilon`, or needs an acknowledgement whose code
    is not in `acknowledge`.
    """
    evaluation = evaluate(portfolio, merge, delta=delta, validation=validation)
    return exporting.export(evaluation, Path(out), target=epsilon, acknowledge=acknowledge)
