"""Clicks that enter something in the ledger. Each is for one screen, and for one run."""

from typing import Any

import streamlit as st

_NEW, _NOW = "new_clicks", "clicks"


def carrying(name: str, shown: object) -> dict[str, Any]:
    """Arguments for the button."""
    return {"on_click": st.session_state.update, "kwargs": {_NEW: {name: shown}}}


def begin() -> list[str]:
    """A click whose run failed or was cut short must not act in a later one. This says so."""
    left, new = st.session_state.get(_NOW), st.session_state.pop(_NEW, {})
    st.session_state[_NOW] = new
    return ["Your last click was not carried out. Click again."] * bool(left and not new)


def keep() -> None:
    """Before a rerun that only starts this run again."""
    st.session_state[_NEW] = st.session_state.get(_NOW, {})


def take(name: str) -> Any:
    """What was on the screen at the click, or None with no click."""
    return st.session_state.get(_NOW, {}).pop(name, None)
