"""A table that the user types in. An edit is one cell of one row, applied to the latest rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import streamlit as st

from dpmerge_core.workspace.store import Workspace
from dpmerge_ui.live import component
from dpmerge_ui.shell import state

# By row id, the cells that are filled.
Rows = dict[str, dict[str, str]]


@dataclass
class _Seen:
    rows: Rows = field(default_factory=dict)
    applied: int = 0  # the time of the last edit that was saved
    current: Rows = field(default_factory=dict)  # as this tab last drew or left them
    apply: Callable[[list[dict[str, Any]] | None], None] = lambda edits: None


def as_shown(name: str) -> Rows:
    """For a button's callback, which can run before that of a cell that was typed before it."""
    seen: _Seen = st.session_state.get(f"table:{name}", _Seen())
    seen.apply(st.session_state.get("live-table", {}).get("edits"))
    return seen.current


def table(
    space: Workspace,
    name: str,
    columns: Mapping[str, tuple[str, str]],
    read: Callable[[Workspace], Rows],
    write: Callable[[Workspace, Rows], None],
) -> None:
    """`columns` gives each one's label and help. A page has one such table at most."""
    seen: _Seen = st.session_state.setdefault(f"table:{name}", _Seen())

    def apply(edits: list[dict[str, Any]] | None) -> None:
        if new := [edit for edit in edits or () if edit["at"] > seen.applied]:
            with state.editing() as latest:
                if (rows := _edited(read(latest), new, seen.rows, columns)) != read(latest):
                    write(latest, rows)
                    seen.current = read(latest)
            seen.applied = new[-1]["at"]

    # A rerun that was interrupted leaves its edits here.
    before = seen.applied
    apply(st.session_state.get("live-table", {}).get("edits"))
    if seen.applied != before:
        st.rerun()
    rows = read(space)
    seen.rows |= rows
    seen.current, seen.apply = rows, apply
    data = {
        "columns": [{"name": n, "label": label, "help": h} for n, (label, h) in columns.items()],
        "rows": [[key, {n: row[n] for n in row if n in columns}] for key, row in rows.items()],
        "applied": seen.applied,
    }
    component.mount("table", data, edits=apply)


def _edited(
    rows: Rows, edits: list[dict[str, Any]], seen: Rows, columns: Mapping[str, object]
) -> Rows:
    """Typing in a row that another tab has deleted brings it back."""
    for edit in edits:
        key, column = str(edit["row"]), edit["column"]
        if column is None:
            rows.pop(key, None)
        elif column in columns:
            rows[key] = filled(rows.get(key, seen.get(key, {})) | {column: str(edit["text"])})
    return {key: cells for key, cells in rows.items() if cells}


def filled(row: Mapping[str, str]) -> dict[str, str]:
    return {column: text.strip() for column, text in row.items() if text.strip()}
