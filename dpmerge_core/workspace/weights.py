"""The Merge page's ticks and sliders, which always sum to 1."""

from dpmerge_core import demo
from dpmerge_core import merge as merging
from dpmerge_core.merge import Merge
from dpmerge_core.messages import InputError, round_up
from dpmerge_core.models import compatibility
from dpmerge_core.portfolio.values import Portfolio
from dpmerge_core.workspace.store import Settings, State

Weights = dict[str, float]


def moved(weights: Weights, name: str, share: float) -> Weights:
    """Sets one weight. The other ticked models share the rest in their old proportions."""
    others = {other: weight for other, weight in weights.items() if other != name}
    if not others:
        return {name: 1.0}
    total = sum(others.values())
    rest = {n: (1 - share) * (w / total if total else 1 / len(others)) for n, w in others.items()}
    return {**rest, name: share}


def ticked(weights: Weights, name: str, on: bool) -> Weights:
    if on:
        return moved(weights, name, 1 / len({*weights, name}))
    return {n: w for n, w in moved(weights, name, 0.0).items() if n != name}


def merge_from(settings: Settings, portfolio: Portfolio) -> Merge | None:
    """None while nothing is ticked."""
    weights = [settings.weights.get(name, 0.0) for name in portfolio.names]
    return Merge(settings.method, weights) if any(weights) else None


def settings_for(state: State, portfolio: Portfolio) -> Settings:
    """The stored settings. They start afresh when a ticked model has gone."""
    old = state.settings.get(state.source)
    if old and old.weights.keys() <= set(portfolio.names):
        return old
    settings = old or Settings(target=_first_target(state.source, portfolio))
    settings.weights = _first_weights(portfolio, settings)
    return settings


def _first_target(source: str, portfolio: Portfolio) -> float:
    """Until the user types their own: a round figure that the middle model meets."""
    if source in demo.DEMOS:
        return demo.DEMOS[source].target
    own = [merging.own_figure(model, Settings.delta) for model in portfolio.models]
    found = sorted(figure.epsilon for figure in own if figure.finite and figure.epsilon)
    return round_up(found[len(found) // 2], 1) if found else 1.0


def _first_weights(portfolio: Portfolio, settings: Settings) -> Weights:
    """Equal weights on as many of the most private models as the target allows."""
    own = {model: merging.own_figure(model, settings.delta) for model in portfolio.models}
    order = sorted(own, key=lambda model: (not own[model].finite, own[model].epsilon or 0.0))
    chosen = order[:1]
    for model in order[1:8]:
        try:
            compatibility.check_averageable([*chosen, model])
        except InputError:
            continue
        if merging.joint_figure([*chosen, model], settings.delta).within(settings.target):
            chosen.append(model)
    return {model.name: 1 / len(chosen) for model in chosen}
