"""The calls that the command line and the `dpmerge` package share."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from dpmerge_core.accounting.figures import DEFAULT_DELTA, check_delta
from dpmerge_core.audit import hidden_state
from dpmerge_core.audit.hidden_state import Audit
from dpmerge_core.evaluation import Evaluation, evaluate
from dpmerge_core.frontier import solver
from dpmerge_core.frontier.measures import Epsilon, HitRate
from dpmerge_core.frontier.solution import Solution
from dpmerge_core.merge import METHODS, Merge
from dpmerge_core.messages import InputError
from dpmerge_core.models.scoring import scorer_for
from dpmerge_core.portfolio.validation import Validation
from dpmerge_core.portfolio.values import Portfolio
from dpmerge_core.release import export as exporting
from dpmerge_core.release.export import Release
from dpmerge_core.release.history import with_history
from dpmerge_core.release.plan import check_target
from dpmerge_core.report import assessment as assessing
from dpmerge_core.report.case import Case


def account(
    portfolio: Portfolio,
    merge: Merge,
    *,
    delta: float = DEFAULT_DELTA,
    validation: Validation | None = None,
) -> Evaluation:
    """The merge's ε and accuracy, with their warnings and assumptions. It releases nothing."""
    return with_history(evaluate(portfolio, merge, delta=delta, validation=validation))


def report(
    portfolio: Portfolio,
    merge: Merge,
    out: str | os.PathLike[str],
    *,
    epsilon: float | None = None,
    delta: float = DEFAULT_DELTA,
    validation: Validation | None = None,
    assessment: str | os.PathLike[str] | None = None,
    dataset: str | None = None,
    audit: Audit | None = None,
) -> Path:
    """Writes the report as .pdf or .docx. `assessment` is a file of answers from the app."""
    from dpmerge_core.report import content, rendering

    out = Path(out)
    check_target(epsilon)
    if (render := rendering.RENDERERS.get(out.suffix.lower())) is None:
        raise InputError(
            f"{out.name}: a report is a .pdf or a .docx. End its name in one of those."
        )
    answers = assessing.read(Path(assessment)) if assessment else assessing.Assessment()
    evaluation = account(portfolio, merge, delta=delta, validation=validation)
    made = render(content.blocks(Case(evaluation, epsilon, answers, {}, dataset, audit)))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(made)
    except OSError as error:
        raise InputError(
            f"{out}: cannot write here ({error.strerror}). Choose another place."
        ) from None
    return out


def solve(
    portfolio: Portfolio,
    *,
    epsilon: float | None = None,
    accuracy: float | None = None,
    hit_rate: float | None = None,
    false_alarms: float = 0.01,
    method: str | None = None,
    basis: str = "certified",
    delta: float = DEFAULT_DELTA,
    validation: Validation | None = None,
) -> Solution:
    """The most accurate merge within `epsilon` or `hit_rate`, or the most private with `accuracy`.

    `accuracy` is in the validation data's metric. An unreachable goal gets the nearest merge.
    """
    check_delta(delta)
    check_target(epsilon)
    if [epsilon, accuracy, hit_rate].count(None) != 2:
        raise InputError("Give one goal: epsilon, accuracy or hit rate.")
    if method not in (None, *METHODS) or basis not in ("certified", "stepwise"):
        raise InputError("method is 'rs' or 'lc', and basis is 'certified' or 'stepwise'.")
    scorer = scorer_for(portfolio, validation)
    if misfits := [] if scorer.singles() else scorer.misfits():
        raise misfits[0]
    if accuracy is not None:
        if not 0 <= accuracy <= (1 if scorer.metric.sign > 0 else 1e300):
            raise InputError(f"accuracy is {accuracy:g}. Give a share from 0 to 1, such as 0.9.")
        found = solver.most_private(scorer, Epsilon(delta, basis), accuracy, method)
    elif hit_rate is not None:
        if not (0 < false_alarms < 1 and 0 < hit_rate <= 1) or basis != "certified":
            raise InputError(
                "A hit rate and its false alarms are shares above 0, such as 0.05 and 0.01, on the "
                "certified basis."
            )
        found = solver.most_accurate(scorer, HitRate(delta, false_alarms), hit_rate, method)
    else:
        found = solver.most_accurate(scorer, Epsilon(delta, basis), epsilon or 0.0, method)
    if found.merge is None:
        return found
    evaluation = account(portfolio, found.merge, delta=delta, validation=validation)
    if evaluation.instead:
        # An earlier draw has used up what a random pick could gain.
        return solve(
            portfolio,
            epsilon=epsilon,
            accuracy=accuracy,
            hit_rate=hit_rate,
            false_alarms=false_alarms,
            method="lc",
            basis=basis,
            delta=delta,
            validation=validation,
        )
    return replace(found, evaluation=evaluation)


def export(
    portfolio: Portfolio,
    merge: Merge,
    out: str | os.PathLike[str],
    *,
    epsilon: float | None = None,
    delta: float = DEFAULT_DELTA,
    validation: Validation | None = None,
    acknowledge: Collection[str] = (),
    dataset: str | None = None,
    override: str | None = None,
    report: bool = True,
) -> Release:
    """Writes the merged model and its certificate to the folder `out`.

    Raises Refused if the merge misses the target `epsilon`, or needs an acknowledgement whose code
    is not in `acknowledge`, or would pass its dataset's budget with no reason in `override`.
    """
    evaluation = account(portfolio, merge, delta=delta, validation=validation)
    release = exporting.export(
        evaluation,
        Path(out),
        target=epsilon,
        acknowledge=acknowledge,
        dataset=dataset,
        override=override,
    )
    if report:
        add_report(release, Case(evaluation, epsilon, dataset=dataset))
    return release


def audit(
    portfolio: Portfolio,
    merge: Merge,
    *,
    adversary: str = "every-step",
    every: int = 2,
    runs: int = hidden_state.RUNS,
    seed: int = 0,
    noise_scale: float = 1.0,
    delta: float = DEFAULT_DELTA,
) -> Audit:
    """A lower bound on the ε of the mechanism that the metadata describes."""
    evaluation = evaluate(portfolio, merge, delta=delta)
    return hidden_state.audit(
        evaluation, adversary=adversary, every=every, runs=runs, seed=seed, noise_scale=noise_scale
    )


def add_report(release: Release, case: Case) -> None:
    """As things stand after the draw, so that its figure is the certificate's."""
    from dpmerge_core.report import content, rendering

    old = case.evaluation
    case = replace(
        case,
        evaluation=account(
            old.portfolio, old.merge, delta=old.delta, validation=old.scorer.validation
        ),
    )
    (release.folder / "internal" / "report.pdf").write_bytes(rendering.pdf(content.blocks(case)))
