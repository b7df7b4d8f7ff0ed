"""Export: check the merge, acknowledge what needs it, and download the bundle."""

import streamlit as st

from dpmerge_core.release import registry
from dpmerge_core.release.history import is_lottery
from dpmerge_core.release.plan import plan_export
from dpmerge_ui import exporting, shown, tiles, words

now = shown.current()
evaluation, settings = now.evaluation, now.settings
left, right = st.columns([8, 3], gap="large")

with right:
    st.subheader("What you get", anchor=False)
    st.markdown(
        "**`public/`** ships: the weights (safetensors and `.pt`), a model card, and a certificate "
        "that anyone can check with `dpmerge verify`.\n\n"
        "**`internal/`** stays with you: the report, input hashes, scores, what you acknowledged, "
        "and the command that repeats this export."
    )
    with st.expander("What ε assumes", expanded=not now.space.state.presenting):
        words.bullets(evaluation.assumptions)

with left:
    merged = max(evaluation.merge.weights) < 1
    st.subheader(
        words.METHODS[evaluation.merge.method] if merged else "Ship one model, unmerged",
        anchor=False,
    )
    tiles.tiles(now.space, now.loaded.scorer, settings, "exact")
    exporting.ingredients(evaluation, now.loaded, settings.target)
    dataset = exporting.dataset_choice(now)
    with registry.opened() as record:
        plan = plan_export(evaluation, settings.target, record, dataset)
    warnings = [w.message for w in evaluation.warnings if w.message != plan.refusal]
    words.warn([*words.loading_warnings(now.loaded), *warnings])
    request = (now.loaded.scorer, evaluation.merge, settings.delta, settings.target, dataset)
    # The click is for what was on the screen, which another tab may have changed since.
    clicked = st.session_state.pop("export_clicked", None)
    made_for, release, bundle = st.session_state.get("export", (None, None, None))
    if made_for == request and bundle.exists():
        exporting.result(release, bundle)
    elif plan.refusal:
        words.fail([plan.refusal])
        st.page_link("pages/merge.py", label="Back to Merge", icon=":material/arrow_back:")
    else:
        override = exporting.budget(plan)
        codes = exporting.acknowledgements(plan)
        if clicked not in (None, request):
            words.warn(
                [
                    "The merge was changed in another tab, so nothing was exported. Check it, and "
                    "click again."
                ]
            )
        ready = codes is not None and override is not None
        st.button(
            "Draw once and export" if is_lottery(evaluation) else "Export",
            type="primary",
            disabled=not ready,
            key="export_button",
            on_click=st.session_state.update,
            kwargs={"export_clicked": request},
        )
        if ready and clicked == request:
            with st.spinner("Recomputing ε with dp-accounting, and writing the files…"):
                st.session_state["export"] = (
                    request,
                    *exporting.write(now, codes or [], dataset, override),
                )
            st.rerun()
