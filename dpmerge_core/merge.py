"""A merge (a method and weights), and its certified and step-wise ε."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from dpmerge_core import steps
from dpmerge_core.accounting import figures, stepwise
from dpmerge_core.accounting.cost import Cost, cost_of
from dpmerge_core.accounting.figures import Figure
from dpmerge_core.messages import InputError, listing, quoted, show_share
from dpmerge_core.models import compatibility, lora
from dpmerge_core.portfolio import federated
from dpmerge_core.portfolio.values import Model, Portfolio

METHODS = ("rs", "lc")


@dataclass(frozen=True)
class Merge:
    """Random selection ('rs') or linear combination ('lc').

    The weights follow the portfolio's order, and are scaled to sum to 1.
    """

    method: str
    weights: Sequence[float]

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"method is {quoted(self.method)}. Use 'rs' or 'lc'.")
        try:
            weights = [float(weight) for weight in self.weights]
        except (TypeError, ValueError):
            raise InputError("weights must be numbers, such as 0.5, 0.3, 0.2.") from None
        if bad := [w for w in weights if not (w == 0 or 1e-100 <= w <= 1e100)]:
            raise InputError(
                f"weights include {bad[0]:g}. Give numbers that are 0 or more, such as 0.5."
            )
        if not any(weights):
            raise InputError("weights are all zero. Give at least one model a weight above 0.")
        total = math.fsum(weights)
        # Weights that already sum to 1 stay as they are, so a printed command repeats exactly.
        scale = 1.0 if abs(total - 1) < 1e-14 else total
        object.__setattr__(self, "weights", tuple(weight / scale for weight in weights))

    def chosen(self, portfolio: Portfolio) -> tuple[tuple[Model, ...], tuple[float, ...]]:
        """The models with a weight above zero, and their weights."""
        if len(self.weights) != len(portfolio.models):
            raise InputError(
                f"weights has {len(self.weights)} values for {len(portfolio.models)} models. Give "
                f"one for each, in this order: {listing(portfolio.names, 12)}. Use 0 to "
                "leave one out."
            )
        pairs = [(m, w) for m, w in zip(portfolio.models, self.weights, strict=True) if w > 0]
        return tuple(m for m, _ in pairs), tuple(w for _, w in pairs)

    def describe(self, portfolio: Portfolio) -> str:
        models, weights = self.chosen(portfolio)
        if len(models) == 1:
            return f"{models[0].name}, unmerged"
        parts = listing(
            (f"{m.name} {show_share(w)}" for m, w in zip(models, weights, strict=True)), 8
        )
        return f"{'The average of' if self.method == 'lc' else 'A random pick of'} {parts}"


def merge_of(portfolio: Portfolio, method: str, weights: dict[Model, float]) -> Merge:
    return Merge(method, [weights.get(model, 0.0) for model in portfolio.models])


def own_figure(model: Model, delta: float) -> Figure:
    return figures.of_steps(model.steps, delta)


def joint_figure(models: Sequence[Model], delta: float) -> Figure:
    return figures.of_steps(steps.union(model.steps for model in models), delta)


def all_in_figure(portfolio: Portfolio, delta: float) -> Figure:
    if portfolio.left_out:
        return Figure(note=f"It would count {listing(portfolio.left_out)}, whose ε is not known.")
    return joint_figure(portfolio.models, delta)


def certified_figure(portfolio: Portfolio, merge: Merge, delta: float) -> Figure:
    models, weights = merge.chosen(portfolio)
    if merge.method == "rs":
        lottery = _lottery(models, delta)
        return lottery.figure(weights) if lottery else Figure(note=figures.SHARED_NOISE)
    outcomes = certified_outcomes(portfolio, merge)
    return figures.of_costs(*outcomes, delta) if outcomes else Figure(note=figures.SHARED_NOISE)


def certified_outcomes(
    portfolio: Portfolio, merge: Merge
) -> tuple[list[Cost], Sequence[float]] | None:
    """What may be released, with its chance. None where shared noise leaves no guarantee."""
    models, weights = merge.chosen(portfolio)
    sets = [model.steps for model in models]
    if merge.method == "lc":
        if terms := one_shot_terms(models, weights):
            return [stepwise.one_shot_cost(terms)], [1.0]
        sets, weights = [steps.union(sets)], (1.0,)
    return None if any(map(steps.shares_noise, sets)) else (list(map(cost_of, sets)), weights)


def follows_weights(models: Sequence[Model], basis: str) -> bool:
    """Whether the ε of their average depends on more than which weights are zero."""
    if one_shot_terms(models, [1.0] * len(models)):
        return True
    private = [model for model in models if model.run]
    if basis != "stepwise" or not _are_separate(models) or _why_no_stepwise(private):
        return False
    return not steps.shares_noise(steps.union(model.steps for model in models))


def _earlier(models: Sequence[Model]) -> steps.Steps:
    return steps.union(tuple(run for run in m.steps if run != m.run) for m in models)


def _are_separate(models: Sequence[Model]) -> bool:
    """Two or more runs, none of them an ancestor of another."""
    own = [model.run.key for model in models if model.run]
    keys = [*own, *(run.key for run in _earlier(models))]
    return len(own) > 1 and len(set(keys)) == len(keys)


@lru_cache(maxsize=4)
def _lottery(models: tuple[Model, ...], delta: float) -> figures.Lottery | None:
    if any(steps.shares_noise(model.steps) for model in models):
        return None
    return figures.lottery(tuple(cost_of(model.steps) for model in models), delta)


def one_shot_terms(models: Sequence[Model], weights: Sequence[float]) -> list[tuple[float, float]]:
    """Each (weight × sensitivity, σ), if these are independent one-shot releases; else nothing."""
    if any(model.fields.get("mechanism") != "gaussian" for model in models):
        return []
    # Releases that were scaled differently would not pool as their sensitivities say.
    if len({model.fields.get("learning_rate") for model in models}) > 1:
        return []
    revealed = steps.union(model.steps for model in models)
    if len(models) < 2 or len(revealed) != len(models) or steps.shares_noise(revealed):
        return []
    terms = []
    for model, weight in zip(models, weights, strict=True):
        fields = model.fields
        if "max_grad_norm" not in fields or lora.is_adapted(model):
            return []
        if model.ancestors or model.run is None or fields.get("microbatch_size", 1) > 1:
            return []
        if federated.is_federated(fields):
            return []
        sigma = model.run.phases[0].noise_multiplier / model.run.group
        terms.append((weight * fields["max_grad_norm"], sigma))
    return terms if compatibility.same_trained_tensors(models) else []


def stepwise_figure(portfolio: Portfolio, merge: Merge, certified: Figure, delta: float) -> Figure:
    models, weights = merge.chosen(portfolio)
    if merge.method == "rs":
        return Figure(note="It applies only to averaging (LC).")
    if certified.epsilon is None:
        return certified
    if one_shot_terms(models, weights):
        return Figure(
            note="These are one-shot releases, whose certified ε already follows the weights."
        )
    private = [(m, m.run, w) for m, w in zip(models, weights, strict=True) if m.run]
    if reason := _why_no_stepwise([model for model, _, _ in private]):
        return Figure(note=reason)
    if not _are_separate(models):
        note = "There are no separate runs to pool, so it equals the certified ε."
        return Figure(certified.rdp, certified.pld, note)
    terms = [
        stepwise.Term(run, weight * model.fields["learning_rate"] * model.fields["max_grad_norm"])
        for model, run, weight in private
    ]
    return stepwise.figure(terms, _earlier(models), certified, delta)


def _why_no_stepwise(models: Sequence[Model]) -> str:
    for model in models:
        fields, name = model.fields, model.name
        schedule = fields.get("lr_schedule", "constant").casefold()
        if not (model.run and model.run.phases):
            return (
                f"{name} has only a claimed guarantee. It needs noise_multiplier, "
                "sample_rate and steps."
            )
        if model.run.group > 1:
            return "There is none for a person with several records."
        if federated.is_federated(fields):
            return f"{name} is a federated model."
        if fields.get("mechanism") == "gaussian":
            return f"{name} is a one-shot release, not DP-SGD."
        if model.run.shuffled:
            return f"{name} used shuffled batches. It needs sampling 'poisson' or 'full'."
        if fields.get("microbatch_size", 1) > 1:
            return f"{name} used microbatches. It needs microbatch_size 1."
        if lora.is_adapted(model):
            return f"{name} has LoRA adapters, whose updates are not a sum of noisy steps."
        if fields.get("optimizer", "sgd") not in ("sgd", "dpsgd"):
            return f"{name} used {quoted(fields['optimizer'])}. It needs optimizer 'sgd'."
        if schedule not in ("constant", "no", "false"):
            return f"{name} has a schedule. It needs a constant learning_rate and clip norm."
        if missing := [
            k for k in ("learning_rate", "max_grad_norm", "optimizer") if k not in fields
        ]:
            return f"It needs {listing(missing)} for {name}. Add that to the runs table."
    if len({model.fields.get("momentum") for model in models}) > 1:
        return "It needs one momentum, stated for all the runs."
    if not compatibility.same_trained_tensors(models):
        return (
            "It needs every run to have trained the same tensors, and some were frozen "
            "in only some."
        )
    return ""
