"""A table that the user edits, and that the workspace keeps."""

from typing import Any

import pandas as pd
import streamlit as st


def rows(key: str, frame: pd.DataFrame, config: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The filled cells of each row, on the run after an edit. Else None."""
    # The editor keeps its edits relative to the rows that it was first given.
    if key not in st.session_state:
        st.session_state[f"{key}:start"] = frame

    def changed() -> None:
        st.session_state[f"{key}:edited"] = True

    edited = st.data_editor(
        st.session_state[f"{key}:start"], key=key, num_rows="dynamic", hide_index=True,
        column_config=config, placeholder="", on_change=changed,
    )  # fmt: skip
    if not st.session_state.pop(f"{key}:edited", False):
        return None
    found = (
        {k: v for k, v in row.items() if not pd.isna(v) and v != ""}
        for row in edited.to_dict("records")
    )
    return list(filter(None, found))
