"""What this installation's earlier exports mean for a merge's figure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dpmerge_core import merge as merging
from dpmerge_core import steps
from dpmerge_core.accounting.figures import or_infinity
from dpmerge_core.evaluation import Evaluation
from dpmerge_core.ledger import books
from dpmerge_core.merge import Merge
from dpmerge_core.messages import Notice, listing, show_epsilon
from dpmerge_core.portfolio.values import Model, Portfolio
from dpmerge_core.release import registry
from dpmerge_core.release.registry import Registry
from dpmerge_core.release.spending import stated_records

FIRST_DRAW = ", before the draw that was made"
REPEATED_DRAW = Notice(
    "repeated_draw",
    "An earlier export already drew among these models, with other weights. The ε of a random "
    "pick holds for one draw only, so the figure is the drawn model's own ε, and until the draw "
    "the least private one's.",
)


def is_lottery(evaluation: Evaluation) -> bool:
    return evaluation.merge.method == "rs" and sum(w > 0 for w in evaluation.merge.weights) > 1


def possible(record: Registry, portfolio: Portfolio, merge: Merge) -> Sequence[Model]:
    """The models that an export of it can reveal: once its draw is made, that one alone."""
    models, weights = merge.chosen(portfolio)
    stored = merge.method == "rs" and record.stored_draw(registry.request_id("rs", models, weights))
    return [m for m in models if not stored or registry.fingerprint_of(m) == stored.fingerprint]


def _is_repeated_draw(record: Registry, portfolio: Portfolio, merge: Merge) -> bool:
    models, weights = merge.chosen(portfolio)
    if merge.method != "rs" or len(models) < 2 or not all(model.file for model in models):
        return False
    stored = record.stored_draw(registry.request_id("rs", models, weights))
    return not stored.first if stored else record.drawn_among(portfolio, models)


def any_repeated_draw(portfolio: Portfolio, merges: Sequence[Merge]) -> bool:
    """Whether an earlier draw involved a model that one of these picks among."""
    picks = (merge.chosen(portfolio)[0] for merge in merges if max(merge.weights) < 1)
    models = list({model for among in picks for model in among})
    with registry.opened() as record:
        return record.drawn_among(portfolio, models)


def in_place_of_a_draw(portfolio: Portfolio, merge: Merge, delta: float) -> tuple[Merge, ...]:
    """After an earlier draw among these steps: each outcome alone, the largest ε first."""
    if merge.method != "rs":
        return ()
    with registry.opened() as record:
        if not _is_repeated_draw(record, portfolio, merge):
            return ()
        outcomes = possible(record, portfolio, merge)
    own = {model: or_infinity(merging.own_figure(model, delta).epsilon) for model in outcomes}
    order = sorted(own, key=lambda m: -own[m])
    return tuple(merging.merge_of(portfolio, "lc", {model: 1.0}) for model in order)


def with_history(evaluation: Evaluation) -> Evaluation:
    portfolio, delta = evaluation.portfolio, evaluation.delta
    if not all(model.file for model in evaluation.merge.chosen(portfolio)[0]):
        return evaluation
    with registry.opened() as record:
        warnings = (*evaluation.warnings, *check(evaluation, record)[1])
    instead = in_place_of_a_draw(portfolio, evaluation.merge, delta)
    certified = (
        merging.certified_figure(portfolio, instead[0], delta) if instead else evaluation.certified
    )
    return replace(evaluation, warnings=warnings, certified=certified, instead=instead)


def _contradictions(
    evaluation: Evaluation, record: Registry, charged: str | None
) -> Iterator[Notice]:
    portfolio = evaluation.portfolio
    for model in portfolio.with_ancestors(list(evaluation.merge.chosen(portfolio)[0])):
        if model.checkpoint and (before := record.costlier_before(model)):
            message = (
                f"{model.name} was exported before with ε {show_epsilon(before[0])} at "
                f"δ = {before[1]:g}, and its metadata now gives less. If a parent or some steps "
                "are missing here, this figure is too small."
            )
            yield Notice("changed-metadata", message)
    names = {portfolio.dataset, charged} - {None, ""} or {books.UNNAMED}
    datasets = filter(None, (books.read(record.db).find(str(name)) for name in names))
    most = max((count for one in datasets for count in one.records_per_person), default=0)
    if (records := stated_records(portfolio)) and records < most:
        message = (
            f"An earlier release from this dataset had up to {most:,} records a person, and these "
            f"models say {records:,}. If the larger number holds, this figure is too small."
        )
        yield Notice("changed-metadata", message)


def check(
    evaluation: Evaluation, record: Registry, dataset: str | None = None
) -> tuple[str | None, tuple[Notice, ...]]:
    """Why it cannot be exported, if so, and the warnings."""
    portfolio, merge = evaluation.portfolio, evaluation.merge
    request = registry.request_id(merge.method, *merge.chosen(portfolio))
    warnings = list(_contradictions(evaluation, record, dataset))
    warnings += [REPEATED_DRAW] * _is_repeated_draw(record, portfolio, merge)
    models = possible(record, portfolio, merge)
    outcomes = [[model] for model in models] if is_lottery(evaluation) else [models]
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
