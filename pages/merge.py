"""Merge: drag the weights, and watch ε and accuracy."""

import streamlit as st

from dpmerge_core import api
from dpmerge_core.evaluation import STEPWISE_CAVEAT
from dpmerge_core.messages import InputError
from dpmerge_core.workspace import weights
from dpmerge_core.workspace.store import OWN
from dpmerge_ui import merge_controls as controls
from dpmerge_ui import pareto, state, subgroups, tiles, words

# Progress bars come and go in a container of their own, so that they move nothing else.
page = st.container(gap=None)
with (status := page.container(gap=None)):
    space = state.workspace()
    loaded = state.load(space)
    words.needs_models(loaded)
    settings = weights.settings_for(space.state, loaded.portfolio)
    lc, rs = state.frontiers(loaded.scorer, settings.delta)

left, right = page.columns([3, 8], gap="medium")
with left.container(gap="xsmall"):
    controls.target_and_method(space, loaded, settings)
    controls.model_sliders(loaded, settings)
    if settings.method == "lc":
        st.caption(
            "Certified ε changes with the ticks. Accuracy and the step-wise estimate "
            "follow the sliders."
        )
    else:
        st.caption("Each slider is that model's chance of being picked. Even a tiny chance counts.")
    if st.button("Export this merge", icon=":material/arrow_forward:", icon_position="right"):
        st.switch_page("pages/export.py")

with right.container(gap="xsmall"):
    evaluation, warnings = None, words.loading_warnings(loaded)
    with st.container(gap="xsmall"):
        try:
            if merge := weights.merge_from(settings, loaded.portfolio):
                evaluation = api.account(
                    loaded.portfolio, merge, delta=settings.delta, validation=loaded.validation
                )
            else:
                st.info("Tick at least one model.")
        except InputError as error:
            words.fail([str(error)])
        if evaluation:
            tiles.tiles(evaluation, loaded.scorer, settings.target)
            tiles.why_no_figure(evaluation, settings.target)
            # The Export page adds up earlier releases. Here they change nothing on the screen.
            warnings += [w.message for w in evaluation.warnings if w.code != "earlier_release"]
            if evaluation.certified.finite and evaluation.certified.note:
                warnings.append(evaluation.certified.note)
        scorer, advice = st.session_state.get("advice", (None, ""))
        if scorer is loaded.scorer:
            st.markdown(f":material/lightbulb: {words.plain(advice)}")

    with status, st.spinner("Drawing the frontiers…"):
        plot = pareto.figure(
            evaluation, lc, rs, loaded.scorer.metric, settings, st.context.theme.type == "dark"
        )
    if plot:
        st.plotly_chart(
            plot,
            config={"displayModeBar": False},
            alt="Accuracy against ε, for the models and their merges",
        )
    else:
        st.info(
            "The plot needs accuracies. Add validation data, or an accuracy column, on "
            "the Models page."
        )

    with st.container(horizontal=True, vertical_alignment="center"):
        st.toggle(
            "Plot the step-wise estimate",
            help=f"Moves the LC curve and the star, and Find best follows it. {STEPWISE_CAVEAT}",
            **controls.setting(
                settings,
                "basis",
                settings.basis == "stepwise",
                lambda on: "stepwise" if on else "certified",
            ),
        )
        with st.popover("δ, all-in ε and baselines"):
            st.number_input(
                "δ (delta)", min_value=1e-30, max_value=0.5, step=1e-6, format="%g",
                help=("The small slack that the guarantee allows. Keep it well below 1 ÷ the "
                "dataset's size."),
                **controls.setting(settings, "delta"),
            )  # fmt: skip
            if evaluation:
                tiles.details(evaluation)
        if evaluation:
            with st.popover("What this assumes"):
                words.bullets(evaluation.assumptions)
        if evaluation and loaded.scorer.measured():
            with st.popover("Metric and subgroups"):
                with st.container(horizontal=True):
                    subgroups.choices(loaded)
                subgroups.of_merge(evaluation, loaded, settings.target)
        if warnings:
            st.badge(
                f"{len(warnings)} warning{'s' * (len(warnings) > 1)} below",
                icon=":material/warning:",
                color="orange",
            )
    if space.state.source != OWN:
        with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
            st.caption(words.demo_note(space.state.source), width="content")
            st.page_link("pages/models.py", label=":small[:blue[Use your own models]]")
    words.warn(warnings)
