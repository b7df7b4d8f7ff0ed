"""The Merge page's controls: the target, the solver, the method and the sliders."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import streamlit as st

from dpmerge_core.common.display import show_epsilon
from dpmerge_core.common.errors import InputError
from dpmerge_core.formats.workspace import Settings
from dpmerge_core.merging.certified import joint_figure, own_figure
from dpmerge_core.merging.pooled import follows_weights
from dpmerge_core.portfolio.model import Model
from dpmerge_core.release import best
from dpmerge_core.scoring import compatibility
from dpmerge_core.workspace import weights
from dpmerge_core.workspace.store import Workspace
from dpmerge_ui.live import component, readout, routes
from dpmerge_ui.shell import state, words
from dpmerge_ui.shell.state import Loaded

_ANY_METHOD = {None: "Either", "lc": "Averaging only", "rs": "A random pick only"}


def setting(
    settings: Settings, name: str, shown: object = None, convert: Callable[[Any], Any] = lambda v: v
) -> dict[str, Any]:
    """Widget arguments that edit one field of the settings."""

    def change(space: Workspace, new: Any) -> None:
        if new is not None:
            setattr(stored(space, settings), name, convert(new))

    return state.bound(name, getattr(settings, name) if shown is None else shown, change)


def stored(space: Workspace, shown: Settings) -> Settings:
    """The settings to edit. A drag may have saved newer ones than the page was drawn with."""
    return space.state.settings.setdefault(space.state.source, shown)


def target_and_method(space: Workspace, loaded: Loaded, settings: Settings) -> None:
    with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall", wrap=False):
        st.number_input(
            "Target: ε at most", min_value=0.0, max_value=1e9, step=0.1, format="%g",
            help=f"The limit that you have to ship under. {readout.EPSILON_HELP}",
            **setting(settings, "target"),
        )  # fmt: skip
        goal = {"epsilon": settings.target} if st.button("Find best", type="primary") else {}
        with st.popover("", icon=":material/tune:", help="Other goals", key="goals"):
            method = st.radio(
                "Method", list(_ANY_METHOD), format_func=_ANY_METHOD.__getitem__, horizontal=True
            )
            goal = _other_goals(loaded) or goal
    # Kept until it is answered, since another rerun may interrupt the search.
    if goal := goal or st.session_state.get("goal", {}):
        st.session_state["goal"] = goal
        try:
            _solve(space, loaded, settings, method, goal)
        except InputError as error:
            words.fail([str(error)])
        del st.session_state["goal"]
    st.radio(
        "How to merge", list(words.METHODS), format_func=words.METHODS.__getitem__,
        help="**Averaging** (linear combination) blends the models into one, and often cancels "
        "some of their noise. **Picking** (random selection) ships one of them, drawn once with "
        "the chances that you set.",
        **setting(settings, "method"),
    )  # fmt: skip


def _other_goals(loaded: Loaded) -> dict[str, float]:
    metric, goal = loaded.scorer.metric, {}
    scale = 100 if metric.percent else 1
    label = (
        f"{metric.title} of at {'least' if metric.sign > 0 else 'most'}{' (%)' * metric.percent}"
    )
    with st.form("least", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        most = float(scale) if metric.sign > 0 else None
        score = st.number_input(label, 0.0, most, None, format="%g", width=230)
        if st.form_submit_button("Find the least ε") and score is not None:
            goal = {"accuracy": score / scale}
    with st.form("risk", border=False), st.container(horizontal=True, vertical_alignment="bottom"):
        hits = st.number_input(
            "Recognised of 1,000, at most", 10, 1000, None, width=230,
            help="By the best possible attack, at 1% false alarms. Guessing gets 10.",
        )  # fmt: skip
        if st.form_submit_button("Find the most accurate") and hits is not None:
            goal = {"hit_rate": hits / 1000}
    return goal


def _solve(
    space: Workspace, loaded: Loaded, settings: Settings, method: str | None, goal: dict[str, Any]
) -> None:
    basis = "certified" if "hit_rate" in goal else settings.basis
    solution = best.solve(
        loaded.portfolio,
        space.ledger.read(),
        method=method,
        basis=basis,
        delta=settings.delta,
        validation=loaded.validation,
        **goal,
    )
    if solution.merge:
        weights.load(settings, solution.merge, loaded.portfolio)
        space.state.settings[space.state.source] = settings
        space.save()
    st.session_state["advice"] = (_about(loaded, settings), solution.reachable, solution.message)


def _about(loaded: Loaded, settings: Settings) -> object:
    return id(loaded.scorer), repr(replace(settings, pins=[], locked=[]))


def advice(loaded: Loaded, settings: Settings) -> None:
    about, reachable, message = st.session_state.get("advice", (None, True, ""))
    if about == _about(loaded, settings):
        icon = ":blue[:material/lightbulb:]" if reachable else ":red[:material/block:]"
        st.markdown(f"{icon} :small[{words.plain(message)}]")
    elif settings.method == "lc":
        st.caption("Certified ε changes with the ticks, not the sliders.")
    else:
        st.caption("Each slider is that model's chance of being picked. Even a tiny chance counts.")


def sliders(space: Workspace, loaded: Loaded, settings: Settings) -> None:
    session = routes.Session(
        space.folder.name, space.state.source, loaded.scorer, settings, space.ledger
    )
    token = st.session_state["live_token"] = routes.register(
        st.session_state.get("live_token"), session
    )
    data = {
        "token": token,
        "stamp": space.read_at,
        "names": loaded.portfolio.names,
        "facts": [_facts(model, loaded, settings) for model in loaded.portfolio.models],
        "method": settings.method,
        "stops": len(weights.STOPS[settings.method]) - 1,
        "sliders": readout.sliders(loaded.portfolio, settings),
    }
    component.mount("sliders", data, moved=lambda when: None)


def _facts(model: Model, loaded: Loaded, settings: Settings) -> str:
    facts = [f"ε {show_epsilon(own_figure(model, settings.delta).epsilon)}"]
    if score := loaded.scorer.singles().get(model):
        facts.append(loaded.scorer.metric.show(score.value))
    models = loaded.portfolio.models
    together = [*(m for m in models if settings.weights.get(m.name)), model]
    offered = settings.method == "lc" and model.name not in settings.weights and len(models) <= 8
    if offered and len(together) > 1 and not follows_weights(together, "certified"):
        try:
            compatibility.check_averageable(together)
            facts.append(
                f"adding it: ε {show_epsilon(joint_figure(together, settings.delta).epsilon)}"
            )
        except InputError:
            facts.append("does not fit")
    return " · ".join(facts)
