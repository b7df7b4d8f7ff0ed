"""Clicks that enter something in the ledger. Each is for one screen, and for one run."""

from typing import Any

import streamlit as st

_NEW, _NOW = "new_clicks", "clicks"


def carrying(name: str, shown: object) -> dict[str, Any]:
    """Arguments for the button."""
    return {"on_click": st.session_state.update, "kwargs": {_NEW: {name: shown}}}


def begin() -> None:
    """A click whose run failed, or never came to its button, must not act in a later one."""
    st.session_state[_NOW] = st.session_state.pop(_NEW, {})


def keep() -> None:
    """Before a rerun that only starts this run again."""
    st.session_state[_NEW] = st.session_state.get(_NOW, {})


def take(name: str) -> Any:
    """What was on the screen at the click, or None with no click."""
    return st.session_state.get(_NOW, {}).pop(name, None)
