"""Export: check the merge, acknowledge what needs it, and download the bundle."""

import streamlit as st

from dpmerge_core.evaluation import evaluate
from dpmerge_core.release import registry
from dpmerge_core.release.plan import is_lottery, plan_export
from dpmerge_core.workspace import weights
from dpmerge_ui import exporting, state, tiles, words

# Progress bars come and go in a container of their own, so that they move nothing else.
page = st.container(gap=None)
with page.container(gap=None):
    space = state.workspace()
    loaded = state.load(space)
    words.needs_models(loaded)
settings = weights.settings_for(space, loaded.portfolio)
merge = weights.merge_from(settings, loaded.portfolio)
if merge is None:
    st.info("Tick at least one model on the Merge page.")
    st.stop()

evaluation = evaluate(loaded.portfolio, merge, delta=settings.delta, validation=loaded.validation)
with registry.opened() as record:
    plan = plan_export(evaluation, settings.target, record)

left, right = page.columns([8, 3], gap="large")
with left:
    merged = max(merge.weights) < 1
    st.subheader(
        words.METHODS[merge.method] if merged else "Ship one model, unmerged", anchor=False
    )
    tiles.tiles(space, loaded.scorer, settings, "exact")
    exporting.ingredients(evaluation, loaded, settings.target)
    warnings = [
        w.message for w in (*evaluation.warnings, *plan.warnings) if w.message != plan.refusal
    ]
    words.warn([*words.loading_warnings(loaded), *warnings])
    if plan.refusal:
        words.fail([plan.refusal])
        st.page_link("pages/merge.py", label="Back to Merge", icon=":material/arrow_back:")
    else:
        codes = exporting.acknowledgements(plan)
        request = (loaded.portfolio, loaded.validation, merge, settings.delta, settings.target)
        made_for, release, bundle = st.session_state.get("export", (None, None, None))
        if made_for == request and bundle.exists():
            exporting.result(release, bundle)
        elif st.button(
            "Draw once and export" if is_lottery(evaluation) else "Export",
            type="primary",
            disabled=codes is None,
        ):
            with st.spinner("Recomputing ε with dp-accounting, and writing the files…"):
                st.session_state["export"] = (
                    request,
                    *exporting.write(space, evaluation, settings.target, codes or []),
                )
            st.rerun()

with right:
    st.subheader("What you get", anchor=False)
    st.markdown(
        "**`public/`** ships: the weights (safetensors and `.pt`), a model card, and a certificate "
        "that anyone can check with `dpmerge verify`.\n\n"
        "**`internal/`** stays with you: input hashes, accuracies, what you acknowledged, and the "
        "command that repeats this export."
    )
    st.subheader("What ε assumes", anchor=False)
    words.bullets(evaluation.assumptions)
