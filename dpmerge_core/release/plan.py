"""What an export would do: whether it may go ahead, and what must be acknowledged first."""

import math
from dataclasses import dataclass

from dpmerge_core import merge as merging
from dpmerge_core.evaluation import STEPWISE_CAVEAT, Evaluation
from dpmerge_core.ledger.books import name_key
from dpmerge_core.messages import InputError, Notice, listing, show_epsilon, show_share
from dpmerge_core.portfolio import seeds
from dpmerge_core.release import history
from dpmerge_core.release.history import is_lottery
from dpmerge_core.release.registry import Registry
from dpmerge_core.release.spending import Spending, spending


@dataclass(frozen=True)
class Plan:
    refusal: str | None = None
    required: tuple[Notice, ...] = ()
    # An assumption that the app asks the user to confirm. Elsewhere it is recorded as assumed.
    optional: tuple[Notice, ...] = ()
    warnings: tuple[Notice, ...] = ()
    spending: Spending | None = None


def check_target(target: float | None) -> None:
    if target is not None and not 0 <= target < math.inf:
        raise InputError(
            f"The target epsilon is {target:g}. Give a number that is 0 or more, such as 1."
        )


def plan_export(
    evaluation: Evaluation, target: float | None, record: Registry, dataset: str | None = None
) -> Plan:
    check_target(target)
    portfolio, certified = evaluation.portfolio, evaluation.certified
    models, weights = evaluation.merge.chosen(portfolio)
    if missing := [model.name for model in models if not model.file]:
        raise InputError(
            f"{listing(missing)}: there is no checkpoint to export. Fill in the file column."
        )
    own = {model: merging.own_figure(model, evaluation.delta) for model in models}
    if not certified.finite:
        usable = [model.name for model, figure in own.items() if figure.within(target or 1e300)]
        instead = f" You can still ship one model unmerged: {listing(usable)}." if usable else ""
        return Plan(f"This merge has no finite certified ε. {certified.note}{instead}")
    if is_lottery(evaluation) and (unbounded := [m.name for m, f in own.items() if not f.finite]):
        return Plan(
            f"The draw could land on {listing(unbounded)}, with no finite ε. Give it no weight."
        )
    refusal, warnings = history.check(evaluation, record, dataset)
    required = []
    if target is not None and not certified.within(target):
        over = (
            f"The certified ε is {show_epsilon(certified.epsilon)}, over the target of {target:g}."
        )
        if not evaluation.stepwise.within(target):
            return Plan(f"{over} Change the weights or the target.", warnings=warnings)
        message = (
            f"{over} Only the step-wise ε, {show_epsilon(evaluation.stepwise.epsilon)}, meets it. "
            f"{STEPWISE_CAVEAT} The certificate will state the certified ε."
        )
        required.append(Notice("stepwise-only", message))
    if target is not None and is_lottery(evaluation):
        risky = [
            f"{model.name} (ε {show_epsilon(own[model].epsilon)}, chance {show_share(weight)})"
            for model, weight in zip(models, weights, strict=True)
            if not own[model].within(target)
        ]
        if risky:
            message = (
                f"The draw can land on a model over the target of {target:g}: "
                f"{listing(risky)}. The ε "
                "of a random pick holds only if you ship whatever is drawn, and never draw again."
            )
            required.append(Notice("over-target-draw", message))
    optional = []
    if assumed := [m.name for m in portfolio.with_ancestors(list(models)) if m.sampling_assumed]:
        message = (
            f"{listing(assumed)} used Poisson sampling, as Opacus does unless "
            "poisson_sampling=False. "
            "With shuffled batches, the true ε can be several times larger."
        )
        optional.append(Notice("poisson-sampling", message))
    spent = spending(evaluation, record, dataset)
    required += filter(None, [spent.doubt, *(w for w in warnings if w.code == "changed-metadata")])
    possible = history.possible(record, portfolio, evaluation.merge)
    reused = record.reusing_seeds(portfolio, possible, name_key(spent.name))
    if not refusal and (others := [model.name for model, same in reused.items() if not same]):
        refusal = (
            f"{listing(others)}: a run that was exported before had the same seed, and two such "
            "models together have no ε. If it was the same run, list its longest exported "
            "checkpoint in this table too, with one run_id. If it is a converted copy (to half "
            f"precision, say), convert the exported file instead. {seeds.RESEED}"
        )
    elif unproven := [model.name for model in reused if not model.recorded]:
        message = (
            f"{listing(unproven)}: this is the very run that an earlier export revealed under "
            "this name "
            "and seed. No checkpoint shows that, so its steps are charged again. If it was "
            "trained anew with that seed, the two together have no ε: do not export."
        )
        required.append(Notice("same-run", message))
    return Plan(refusal, tuple(required), tuple(optional), warnings, spent)
