"""A table that the user edits. Each edit is applied to the latest saved rows, cell by cell."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import streamlit as st

from dpmerge_core.workspace import changes
from dpmerge_core.workspace.store import Workspace
from dpmerge_ui.shell import state

# By row id, the cells that are filled.
Rows = dict[str, dict[str, Any]]


@dataclass
class _View:
    """Streamlit's editor holds its edits relative to `start`, and drops them if that changes."""

    start: Rows
    shown: Rows
    columns: Sequence[str]
    key: str = field(default_factory=lambda: secrets.token_hex(8))


def table(
    space: Workspace,
    name: str,
    config: dict[str, Any],
    read: Callable[[Workspace], Rows],
    write: Callable[[Workspace, Rows], None],
    *,
    numbers: Sequence[str] = (),
) -> None:
    saved, columns = read(space), list(config)
    view: _View | None = st.session_state.get(f"view:{name}")
    if not (
        view and view.key in st.session_state and (view.shown, view.columns) == (saved, columns)
    ):
        view = st.session_state[f"view:{name}"] = _View(saved, saved, columns)

    def changed(view: _View) -> None:
        before, view.shown = view.shown, _edited(view, st.session_state[view.key])
        if before != view.shown:
            with state.editing() as latest:
                write(latest, changes.applied(before, view.shown, read(latest)))

    kinds = {column: float if column in numbers else "string" for column in columns}
    st.data_editor(
        pd.DataFrame(list(view.start.values()), columns=columns).astype(kinds), key=view.key,
        num_rows="dynamic", hide_index=True, column_config=config, placeholder="",
        on_change=changed, args=(view,),
    )  # fmt: skip


def _edited(view: _View, edits: dict[str, Any]) -> Rows:
    rows = {
        key: cells | edits["edited_rows"].get(at, {})
        for at, (key, cells) in enumerate(view.start.items())
        if at not in edits["deleted_rows"]
    }
    rows |= {f"{view.key}-{at}": cells for at, cells in enumerate(edits["added_rows"])}
    return {key: cells for key, row in rows.items() if (cells := filled(row))}


def filled(row: dict[str, Any]) -> dict[str, Any]:
    cells = {key: value.strip() if isinstance(value, str) else value for key, value in row.items()}
    return {key: value for key, value in cells.items() if value not in (None, "")}
