"""Everything that is said about one merge: its ε, its accuracy, and what they assume."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from dpmerge_core import merge as merging
from dpmerge_core.accounting import figures
from dpmerge_core.accounting.figures import Figure, json_epsilon
from dpmerge_core.merge import Merge
from dpmerge_core.messages import Notice, listing
from dpmerge_core.models import Unscorable, checks, compatibility, scores
from dpmerge_core.models.breakdown import Part, breakdown
from dpmerge_core.models.scores import Score
from dpmerge_core.models.scoring import Scorer, scorer_for
from dpmerge_core.portfolio.units import unit_key
from dpmerge_core.portfolio.validation import Validation
from dpmerge_core.portfolio.values import Model, Portfolio

STEPWISE_CAVEAT = (
    "The step-wise ε is an estimate, not a guarantee: it treats the runs as one run on the "
    "averaged model, and for some losses it is too low."
)


@dataclass(frozen=True, eq=False)
class Evaluation:
    portfolio: Portfolio
    merge: Merge
    delta: float
    certified: Figure
    stepwise: Figure
    scorer: Scorer
    score: Score | None  # by the scorer's metric
    accuracy_note: str  # why there is no accuracy, or where it comes from
    warnings: tuple[Notice, ...]
    assumptions: tuple[str, ...]
    # Where an earlier draw leaves the lottery no credit: its outcomes, the largest ε first.
    instead: tuple[Merge, ...] = ()

    @property
    def covered(self) -> tuple[Merge, ...]:
        """A figure must hold for each of these."""
        return self.instead or (self.merge,)

    @property
    def accuracy(self) -> float | None:
        if self.score is None or self.scorer.metric.key == "accuracy":
            return None if self.score is None else self.score.value
        parts = self.breakdown("class")
        rows = sum(part.rows for part in parts)
        return sum(part.score.value * part.rows for part in parts) / rows if parts else None

    def breakdown(self, by: str) -> list[Part]:
        """`by` is 'class' or 'group'."""
        if self.score is None:
            return []
        chosen = self.merge.chosen(self.portfolio)
        return breakdown(self.scorer, *chosen, lottery=self.merge.method == "rs", by=by)

    def _metric_json(self) -> dict[str, Any] | None:
        if self.score is None:
            return None
        metric = self.scorer.metric
        ends = metric.interval(self.score)
        interval = ends and sorted(metric.sign * end for end in ends)
        return {"name": metric.key, "value": metric.sign * self.score.value, "interval": interval}

    @property
    def per_record(self) -> Figure | None:
        """The certified figure for one record, where the headline is for a person with several."""
        if (self.portfolio.records_per_person or 1) == 1:
            return None
        each = (
            merging.certified_figure(self.portfolio.per_record, merge, self.delta)
            for merge in self.covered
        )
        return max(each, key=lambda figure: (not figure.finite, figure.epsilon or 0.0))

    @property
    def all_in(self) -> Figure:
        """The joint release of the whole portfolio, which covers choosing among its models."""
        return merging.all_in_figure(self.portfolio, self.delta)

    @property
    def baselines(self) -> dict[str, float | None]:
        """ε for releasing all the weighted models, by four methods."""
        models, _ = self.merge.chosen(self.portfolio)
        joint = merging.joint_figure(models, self.delta)
        classic: dict[str, float | None] = dict.fromkeys(("basic", "advanced"))
        if joint.epsilon is not None:
            classic = figures.composition_baselines([model.steps for model in models], self.delta)
        return {"joint_rdp": joint.rdp, "joint_pld": joint.pld, **classic}

    def to_json(self) -> dict[str, Any]:
        shown = {"certified": self.certified, "stepwise": self.stepwise, "all_in": self.all_in}
        notes = {key: figure.note for key, figure in shown.items()} | {
            "accuracy": self.accuracy_note
        }
        return {
            "method": self.merge.method,
            "weights": list(self.merge.weights),
            "delta": self.delta,
            **{key: figure.to_json() for key, figure in shown.items()},
            "unit": self.portfolio.protected,
            "per_record": self.per_record and self.per_record.to_json(),
            "baselines": {key: json_epsilon(value) for key, value in self.baselines.items()},
            "accuracy": self.accuracy,
            "metric": self._metric_json(),
            **{f"by_{by}": [p.to_json() for p in self.breakdown(by)] for by in ("class", "group")},
            "models": [
                {"name": model.name, "certified": merging.own_figure(model, self.delta).to_json()}
                for model in self.portfolio.models
            ],
            "notes": {key: note for key, note in notes.items() if note},
            "assumptions": list(self.assumptions),
            "warnings": [vars(warning) for warning in self.warnings],
        }


def evaluate(
    portfolio: Portfolio,
    merge: Merge,
    *,
    delta: float = figures.DEFAULT_DELTA,
    validation: Validation | None = None,
) -> Evaluation:
    figures.check_delta(delta)
    models, _ = merge.chosen(portfolio)
    if merge.method == "lc":
        compatibility.check_averageable(models)
    certified = merging.certified_figure(portfolio, merge, delta)
    stepwise = merging.stepwise_figure(portfolio, merge, certified, delta)
    scorer = scorer_for(portfolio, validation)
    try:
        score = score_of(scorer, merge)
        note = "From the runs table, not measured." if score.influence is None else ""
    except Unscorable as reason:
        score, note = None, str(reason)
    involved = portfolio.with_ancestors(list(models))
    warnings = portfolio.notices_about(involved)
    warnings += _delta_warnings(involved, delta)
    warnings += checks.about_models(scorer, models)
    if score and merge.method == "lc":
        warnings += checks.about_average(scorer, models, score)
    assumptions = _assumptions(scorer, involved)
    if stepwise.epsilon is not None and stepwise.epsilon != certified.epsilon:
        assumptions.append(
            f"{STEPWISE_CAVEAT} It assumes constant learning rates and one momentum."
        )
    return Evaluation(
        portfolio,
        merge,
        delta,
        certified,
        stepwise,
        scorer,
        score,
        note,
        tuple(warnings),
        tuple(assumptions),
    )


def score_of(scorer: Scorer, merge: Merge) -> Score:
    """RS: the expectation over the draw. LC: measured on the averaged weights."""
    models, weights = merge.chosen(scorer.portfolio)
    if merge.method == "rs" or len(models) == 1:
        return scores.expected([scorer.single(model) for model in models], weights)
    return scorer.average(models, weights)


def best_single(scorer: Scorer, target: float, delta: float) -> tuple[Model, Score] | None:
    within = [
        (model, score)
        for model, score in scorer.singles().items()
        if merging.own_figure(model, delta).within(target)
    ]
    return max(within, key=lambda pair: pair[1].value, default=None)


def _delta_warnings(models: list[Model], delta: float) -> list[Notice]:
    size = max((m.fields.get("dataset_size", 0) for m in models if m.run), default=0)
    if delta * size < 1:
        return []
    message = (
        f"δ = {delta:g} is not below 1/n for a dataset of {size:,}. The ε is right, "
        "but at such a δ "
        f"it would allow publishing someone's record outright. Use a δ well below {1 / size:.1g}."
    )
    return [Notice("large_delta", message)]


def _assumptions(scorer: Scorer, models: list[Model]) -> list[str]:
    portfolio, validation = scorer.portfolio, scorer.validation
    unit, records = f"one {portfolio.protected}", portfolio.records_per_person
    if records:
        unit += f" with up to {records:,} {portfolio.unit or 'record'}{'s' * (records > 1)}"
    caveat = " A person with several is protected less: set records_per_person to see by how much."
    found = [
        f"ε protects {unit}, present or left "
        f"blank.{caveat * (unit_key(portfolio.protected) != 'person')} The dataset's size is "
        "treated as public.",
        "The metadata is true, and all the models were trained on the same dataset.",
    ]
    holders = defaultdict(list)
    for model in models:
        for assumption in filter(None, [*model.assumptions, scorer.how_run(model)]):
            holders[assumption].append(model.name)
    found += [f"{listing(names)}: {assumption}" for assumption, names in holders.items()]
    found.append(
        "Choosing weights by accuracy is not counted, as is usual. The all-in ε counts it, "
        "provided that the validation data is public."
    )
    if validation and not validation.public:
        found.append(
            "The validation data is not marked public. No ε protects it, or covers what its "
            "accuracies reveal."
        )
    return found
