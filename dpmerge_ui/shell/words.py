"""Phrases and messages that several pages use."""

from collections.abc import Iterable, Sequence

import streamlit as st

from dpmerge_core.common.display import escape_markdown as plain
from dpmerge_core.common.display import first_problems, listing
from dpmerge_core.demos import recipes
from dpmerge_ui.shell.state import Loaded

METHODS = {"lc": "Average the weights (LC)", "rs": "Pick one at random (RS)"}


def demo_note(source: str) -> str:
    return (
        f"Demo: {recipes.DEMOS[source].title.lower()}, trained on public data "
        f"({recipes.DEMOS[source].source}) "
        "with fixed seeds."
    )


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        st.warning(plain(message), icon=":material/warning:")


def fail(messages: Iterable[str]) -> None:
    for message in first_problems(messages):
        st.error(plain(message), icon=":material/error:")


def bullets(items: Iterable[str]) -> None:
    st.markdown("\n".join(f"- {plain(item)}" for item in items))


def needs_models(loaded: Loaded) -> None:
    """Stops the page while no model has an ε."""
    if not loaded.portfolio.models:
        st.info("No model is ready yet. Each needs a checkpoint or a row of metadata.")
        fail(loaded.problems)
        st.page_link("pages/models.py", label="Go to Models", icon=":material/arrow_forward:")
        st.stop()


def loading_warnings(loaded: Loaded) -> list[str]:
    found = [str(loaded.validation_error)] if loaded.validation_error else []
    if left_out := loaded.portfolio.left_out:
        found.append(
            f"Left out until their metadata is fixed on the Models page: {listing(left_out)}."
        )
    return found


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Every cell is literal text. All but the first `left` columns align right."""
    lines = [" | ".join(plain(str(cell)) for cell in row) for row in (header, *rows)]
    lines.insert(1, " | ".join("---" if at < left else "--:" for at in range(len(header))))
    st.markdown("\n".join(f"| {line} |" for line in lines))
