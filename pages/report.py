"""Report: the guided assessment, and the PDF and DOCX that record it."""

from dataclasses import replace
from functools import partial

import streamlit as st

from dpmerge_core.formats.assessment import Assessment, to_json
from dpmerge_core.portfolio.evidence import sentence
from dpmerge_core.report import assessment, caveats, content, rendering
from dpmerge_core.workspace.store import Workspace
from dpmerge_ui.report import questionnaire
from dpmerge_ui.shell import proposal, words

now = proposal.current()
case = now.case()
with st.container(gap=None), st.spinner("Confirming the figure with dp-accounting…"):
    headline = case.headline
left, right = st.columns([2, 1], gap="large")

with left:
    names = [
        "Processing",
        "Necessity",
        "Consultation",
        "Trust",
        "Measures",
        "Risks and actions",
        "Sign-off",
    ]
    tabs = st.tabs(names)
    with tabs[5]:
        questionnaire.risks_and_actions(now.space)
    known = caveats.known(now.evaluation)
    for tab, questions in zip([*tabs[:5], tabs[-1]], assessment.SECTIONS.values(), strict=True):
        with tab:
            for question in questions:
                questionnaire.ask(now.space, question, known, headline)


def latest() -> Assessment:
    """A click on a download also ends the typing of an answer, which is saved meanwhile."""
    return Workspace(now.space.folder.name).state.assessment


def report(suffix: str) -> bytes:
    return rendering.RENDERERS[suffix](content.blocks(replace(case, assessment=latest())))


with right:
    with st.container(border=True, gap="xsmall", key="to_sign"):
        st.markdown(f":small[The figure to sign ({case.basis})]")
        st.subheader(words.plain(headline), anchor=False)
        st.markdown(
            words.plain(
                f"{now.evaluation.merge.describe(now.loaded.portfolio)}. {case.risk.sentence}"
            )
        )
        st.caption(words.plain(sentence(now.evaluation.evidence)))
    if not case.figure.within(now.settings.target):
        words.warn([f"That is over the target of {now.settings.target:g}. {case.figure.note}"])
    if case.outdated:
        words.warn(
            [
                f"The sign-off was entered for {min(case.outdated.values())}. Enter it again for "
                "this figure."
            ]
        )
    if case.refuted:
        words.fail(["The audit of this merge contradicts the figure. Do not sign it."])
    done, total = len(case.answers.keys() & assessment.QUESTIONS.keys()), len(assessment.QUESTIONS)
    st.progress(
        done / total, f"{done} of {total} questions answered. The report shows the rest as open."
    )
    with st.container(horizontal=True, gap="xsmall"):
        for suffix, label in ((".pdf", "Report as PDF"), (".docx", "Editable DOCX")):
            st.download_button(
                label,
                partial(report, suffix),
                f"dpmerge-report{suffix}",
                on_click="ignore",
                type="primary" if suffix == ".pdf" else "secondary",
                icon=":material/download:",
            )
        if not now.space.state.presenting:
            st.download_button(
                "Answers as JSON",
                lambda: to_json(latest()),
                "assessment.json",
                type="tertiary",
                on_click="ignore",
                help="For `dpmerge report --assessment`.",
            )
    st.caption(content.NO_CLAIM)
    with st.expander("What the figure does not cover", expanded=True):
        words.bullets(caveats.caveats(case.answers, now.evaluation))
