"""What an export would do: whether it may go ahead, and what must be acknowledged first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dpmerge_core import merge as merging
from dpmerge_core import steps
from dpmerge_core.evaluation import STEPWISE_CAVEAT, Evaluation
from dpmerge_core.ledger.books import name_key
from dpmerge_core.merge import Merge
from dpmerge_core.messages import InputError, Notice, listing, show_epsilon, show_share
from dpmerge_core.portfolio import seeds
from dpmerge_core.portfolio.values import Model, Portfolio
from dpmerge_core.release import registry
from dpmerge_core.release.registry import Registry
from dpmerge_core.release.spending import Spending, spending

REPEATED_DRAW = Notice(
    "repeated_draw",
    "An earlier export already drew among these models, with other weights. The ε of a random "
    "pick holds for one draw only, so the figure is the drawn model's own ε, and until the draw "
    "the least private one's.",
)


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


def is_lottery(evaluation: Evaluation) -> bool:
    return evaluation.merge.method == "rs" and sum(w > 0 for w in evaluation.merge.weights) > 1


def in_place_of_a_draw(portfolio: Portfolio, merge: Merge, delta: float) -> Merge | None:
    """After an earlier draw among these steps: the drawn model, or until then the costliest."""
    models, weights = merge.chosen(portfolio)
    if merge.method != "rs" or len(models) < 2 or not all(model.file for model in models):
        return None
    with registry.opened() as record:
        stored = record.stored_draw(registry.request_id("rs", models, weights))
        if stored.first if stored else not record.drawn_among(portfolio, models):
            return None
    possible = [m for m in models if not stored or registry.fingerprint_of(m) == stored.fingerprint]
    own = {model: merging.own_figure(model, delta).epsilon for model in possible}
    worst = max(own, key=lambda model: math.inf if own[model] is None else own[model] or 0.0)
    return merging.merge_of(portfolio, "lc", {worst: 1.0})


def with_history(evaluation: Evaluation) -> Evaluation:
    """Adds what this installation's earlier exports mean for the figure."""
    portfolio, delta = evaluation.portfolio, evaluation.delta
    if not all(model.file for model in evaluation.merge.chosen(portfolio)[0]):
        return evaluation
    with registry.opened() as record:
        evaluation = replace(
            evaluation, warnings=(*evaluation.warnings, *_history(evaluation, record)[1])
        )
    if instead := in_place_of_a_draw(portfolio, evaluation.merge, delta):
        return replace(
            evaluation,
            certified=merging.certified_figure(portfolio, instead, delta),
            instead=instead,
        )
    return evaluation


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
    refusal, warnings = _history(evaluation, record)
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
    if not refusal and (reused := record.reusing_seeds(portfolio, models, name_key(spent.name))):
        refusal = (
            f"{listing(reused)}: a run that was exported before had the same seed, and two such "
            "models together have "
            "no ε. If it was the same run, list both checkpoints in one table, with one run_id. "
            f"{seeds.RESEED}"
        )
    return Plan(refusal, tuple(required), tuple(optional), warnings, spent)


def _history(evaluation: Evaluation, record: Registry) -> tuple[str | None, tuple[Notice, ...]]:
    portfolio = evaluation.portfolio
    models, weights = evaluation.merge.chosen(portfolio)
    request = registry.request_id(evaluation.merge.method, models, weights)
    warnings = []
    for model in models:
        if before := record.costlier_before(model):
            message = (
                f"{model.name} was exported before with ε {show_epsilon(before)} at δ = 1e-5, and "
                "its metadata now gives "
                "less. If a parent or some steps are missing here, this figure is too small."
            )
            warnings.append(Notice("changed-metadata", message))
    outcomes: list[Sequence[Model]] = [models]
    if is_lottery(evaluation):
        stored = record.stored_draw(request)
        outcomes = [
            [m] for m in models if not stored or registry.fingerprint_of(m) == stored.fingerprint
        ]
        if not stored.first if stored else record.drawn_among(portfolio, models):
            warnings.append(REPEATED_DRAW)
    earlier = record.released(portfolio, request)
    if not earlier:
        return None, tuple(warnings)
    names = listing(model.name for model in earlier)
    if any(steps.shares_noise(steps.union(m.steps for m in (*earlier, *o))) for o in outcomes):
        message = (
            f"Earlier exports revealed {names}. This one could reveal a run with the "
            "same noise, and "
            "two such models together have no ε. Keep to what was exported, or retrain."
        )
        return message, (*warnings, Notice("earlier_release", message))
    together = merging.joint_figure([*earlier, *(m for o in outcomes for m in o)], evaluation.delta)
    message = (
        f"Earlier exports revealed {names}. Each certificate covers one export alone. Together "
        f"with this one they have ε {show_epsilon(together.epsilon)} at most, had that been "
        "planned in advance. The ledger has the dataset's total."
    )
    return None, (*warnings, Notice("earlier_release", message))
