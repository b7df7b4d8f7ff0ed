"""The Report page's questions. Each answer is saved as it is given."""

from contextlib import suppress
from datetime import date
from typing import Any

import streamlit as st

from dpmerge_core.common.errors import InputError
from dpmerge_core.formats.assessment import LONGEST_ANSWER
from dpmerge_core.report.assessment import Question
from dpmerge_core.report.guidance import GUIDANCE
from dpmerge_core.workspace.store import Workspace
from dpmerge_ui.shell import state

_SIGNING = ("decision", "signatory", "signed_on")


def ask(space: Workspace, question: Question, known: dict[str, str], headline: str) -> None:
    key, label = question.key, question.text
    meaning, example = GUIDANCE[key]
    help = f"{meaning}\n\nFor example: {example}"
    if key in known:
        st.markdown(
            f":small[{label}]  \n**{known[key]}** :gray[:small[from the metadata]]", help=help
        )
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
        return {"help": help, **state.bound(f"answer:{space.state.source}:{key}", value, change)}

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
        st.text_input(label, placeholder=f"e.g. {example}", **tied(answer))
    else:
        st.text_area(label, height="content", placeholder=f"e.g. {example}", **tied(answer))
