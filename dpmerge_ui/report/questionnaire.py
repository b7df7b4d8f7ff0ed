"""The Report page's questions and tables. Each answer is saved as it is given."""

from contextlib import suppress
from datetime import date
from typing import Any

import streamlit as st

from dpmerge_core.common.errors import InputError
from dpmerge_core.formats.assessment import LONGEST_ANSWER, Action, RegisteredRisk
from dpmerge_core.report import assessment
from dpmerge_core.report.assessment import Question
from dpmerge_core.workspace.store import Workspace
from dpmerge_ui.shell import editors, state, words

_SIGNING = ("decision", "signatory", "signed_on")


def ask(space: Workspace, question: Question, known: dict[str, str], headline: str) -> None:
    key, label = question.key, words.plain(question.text)
    if key in known:
        st.markdown(f":small[{label}]  \n**{known[key]}** :gray[:small[from the metadata]]")
        return

    def change(space: Workspace, answer: object) -> None:
        if len(text := str(answer or "")) > LONGEST_ANSWER:
            raise InputError(
                f"Your answer to '{question.text}' is not saved yet: it has {len(text):,} "
                f"characters, and {LONGEST_ANSWER:,} is the most. Shorten it."
            )
        space.state.assessment.answers[key] = text
        if key in _SIGNING:
            space.state.assessment.signed_for[key] = headline

    def tied(value: object) -> dict[str, Any]:
        return state.bound(f"answer:{space.state.source}:{key}", value, change)

    answer = space.state.assessment.answers.get(key, "")
    if space.state.assessment.signed_for.get(key, headline) != headline:
        answer = ""
    if question.choices:
        st.pills(label, question.choices, **tied(answer if answer in question.choices else None))
    elif question.kind == "date":
        day = None
        with suppress(ValueError):
            day = date.fromisoformat(answer)
        st.date_input(label, None, date.min, date.max, format="YYYY-MM-DD", width=200, **tied(day))
    elif question.kind == "short":
        st.text_input(label, **tied(answer))
    else:
        st.text_area(label, height="content", **tied(answer))


def _edit(space: Workspace, name: str, kind: type, config: dict[str, Any]) -> None:
    def read(space: Workspace) -> editors.Rows:
        rows = getattr(space.state.assessment, name)
        return {row.id: editors.filled({key: getattr(row, key) for key in config}) for row in rows}

    def write(space: Workspace, rows: editors.Rows) -> None:
        setattr(space.state.assessment, name, [kind(**row, id=key) for key, row in rows.items()])

    editors.table(space, f"{name}:{space.state.source}", config, read, write)


def risks_and_actions(space: Workspace) -> None:
    columns = st.column_config
    st.markdown(
        "**Risks to people.** Click the empty row to add one, such as 'someone learns that a "
        "person took part'."
    )
    _edit(
        space,
        "risks",
        RegisteredRisk,
        {
            "risk": columns.TextColumn("Risk", width="medium"),
            "likelihood": columns.SelectboxColumn("Likelihood", options=assessment.LIKELIHOODS),
            "severity": columns.SelectboxColumn("Severity", options=assessment.SEVERITIES),
            "measures": columns.TextColumn("Measures", width="medium"),
            "likelihood_after": columns.SelectboxColumn(
                "Likelihood after", options=assessment.LIKELIHOODS
            ),
            "severity_after": columns.SelectboxColumn(
                "Severity after", options=assessment.SEVERITIES
            ),
        },
    )
    if listed := space.state.assessment.risks:
        levels = [
            [
                r.risk,
                assessment.level(r.likelihood, r.severity) or "Open",
                assessment.level(r.likelihood_after, r.severity_after) or "Open",
            ]
            for r in listed
        ]
        words.table(["Likelihood × severity", "Before measures", "After"], levels)
    st.markdown("**Actions**")
    _edit(
        space,
        "actions",
        Action,
        {
            "action": columns.TextColumn("Action", width="large"),
            "owner": columns.TextColumn("Owner"),
            "due": columns.TextColumn("Due"),
        },
    )
