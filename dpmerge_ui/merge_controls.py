"""The Merge page's controls: target, method, and a tick box and slider for each model."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from dpmerge_core import merge as merging
from dpmerge_core.frontier.best import find_best
from dpmerge_core.messages import show_epsilon, show_share
from dpmerge_core.portfolio.values import Model
from dpmerge_core.workspace import weights
from dpmerge_core.workspace.store import Settings, Workspace
from dpmerge_ui import state, words
from dpmerge_ui.state import Loaded

# An RS figure responds to the logarithm of a weight, so the slider's low end is logarithmic.
_CHANCES = [0.0, *(float(f"{m}e{e}") for e in range(-6, -1) for m in (1, 2, 5))]
_CHANCES += [step / 20 for step in range(2, 21)]


def setting(
    settings: Settings, name: str, shown: object = None, convert: Callable[[Any], Any] = lambda v: v
) -> dict[str, Any]:
    """Widget arguments that edit one field of the settings."""
    value = getattr(settings, name) if shown is None else shown
    return _editing(settings, name, value, lambda new: setattr(settings, name, convert(new)))


def _editing(
    settings: Settings, key: str, value: object, edit: Callable[[Any], object]
) -> dict[str, Any]:
    def change(space: Workspace, new: Any) -> None:
        if new is not None:
            edit(new)
        space.state.settings[space.state.source] = settings
        st.session_state.pop("advice", None)

    return state.bound(key, value, change)


def target_and_method(space: Workspace, loaded: Loaded, settings: Settings) -> None:
    field, button = st.columns([3, 2], vertical_alignment="bottom")
    field.number_input(
        "Target: ε at most", min_value=0.0, max_value=1e9, step=0.1, format="%g",
        help=f"The limit that you have to ship under. {words.EPSILON_HELP}",
        **setting(settings, "target"),
    )  # fmt: skip
    if button.button("Find best", type="primary", width="stretch"):
        lc, rs = state.frontiers(loaded.scorer, settings.delta)
        advice = find_best(loaded.scorer, lc, rs, settings.target, settings.basis)
        if advice.merge:
            models, shares = advice.merge.chosen(loaded.portfolio)
            settings.method = "rs" if advice.merge.method == "rs" else "lc"
            settings.weights = {m.name: share for m, share in zip(models, shares, strict=True)}
            space.state.settings[space.state.source] = settings
            space.save()
        st.session_state["advice"] = (loaded.scorer, advice.message)
    st.radio(
        "How to merge", list(words.METHODS), format_func=words.METHODS.__getitem__,
        help="**Averaging** (linear combination) blends the models into one, and often cancels "
        "some of their noise. **Picking** (random selection) ships one of them, drawn once with "
        "the chances that you set.",
        **setting(settings, "method"),
    )  # fmt: skip


def model_sliders(loaded: Loaded, settings: Settings) -> None:
    many = len(loaded.portfolio.models) > 5
    with st.container(gap=None, height=390 if many else "content", border=many):
        for model in loaded.portfolio.models:
            _model_slider(model, loaded, settings)


def _model_slider(model: Model, loaded: Loaded, settings: Settings) -> None:
    name, on = model.name, model.name in settings.weights
    share = settings.weights.get(name, 0.0)
    facts = [f"ε {show_epsilon(merging.own_figure(model, settings.delta).epsilon)}"]
    if score := loaded.scorer.singles().get(model):
        facts.append(loaded.scorer.metric.show(score.value))
    chosen = [m for m in loaded.portfolio.models if settings.weights.get(m.name)]
    if (
        not on
        and settings.method == "lc"
        and chosen
        and model.fields.get("mechanism") != "gaussian"
    ):
        joint = merging.joint_figure([*chosen, model], settings.delta)
        facts.append(f"adding it: ε {show_epsilon(joint.epsilon)}")

    def set_weights(new: weights.Weights) -> None:
        settings.weights = new

    st.checkbox(
        f"**{words.plain(name)}** :gray[{' · '.join(facts)}]",
        **_editing(
            settings,
            f"tick:{name}",
            on,
            lambda new: set_weights(weights.ticked(settings.weights, name, new)),
        ),
    )
    scale = 100 if settings.method == "lc" else 1
    common = _editing(
        settings, f"{settings.method}:{name}", share * scale,
        lambda new: set_weights(weights.moved(settings.weights, name, new / scale)),
    )  # fmt: skip
    common |= {"disabled": not on or len(settings.weights) == 1, "label_visibility": "collapsed"}
    label = f"Weight of {words.plain(name)}"
    if settings.method == "lc":
        # A small weight still counts in full, so it must not read as 0%.
        digits = "%.1g%%" if 0 < share < 0.01 else "%.0f%%"
        st.slider(label, 0.0, 100.0, step=1.0, format=digits, **common)
    else:
        options = sorted([share, *(c for c in _CHANCES if show_share(c) != show_share(share))])
        st.select_slider(label, options, format_func=show_share, **common)
