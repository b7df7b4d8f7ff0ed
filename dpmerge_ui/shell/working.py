"""The progress bar at the top of every page, and its Cancel button."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from dpmerge_core.common import progress
from dpmerge_core.common.display import escape_markdown

# Under this key, a page keeps a request that outlives reruns. Cancelling drops it.
UNFINISHED = "unfinished"
_CANCELLED = "cancelled"
_LONG_SECONDS = 2.0


class Cancelled(BaseException):
    """No Exception, which the work might take for a fault of a model's."""


def _cancel() -> None:
    st.session_state.pop(UNFINISHED, None)
    st.session_state[_CANCELLED] = True


@contextmanager
def shown_in(place: DeltaGenerator) -> Iterator[None]:
    """A click ends the run, and Streamlit starts another.

    What a button began is then over. What the page itself needs would begin again, so that one run
    is drawn only as far as its first long work.
    """
    cancelled, began = st.session_state.pop(_CANCELLED, False), time.monotonic()
    row: DeltaGenerator | None = None
    bar, offered = place, False

    def show(done: float, text: str) -> None:
        nonlocal row, bar, offered
        long = time.monotonic() - began > _LONG_SECONDS
        if cancelled and long:
            raise Cancelled
        if row is None:
            row = place.container(horizontal=True, vertical_alignment="bottom", wrap=False)
            bar = row.empty()
        bar.progress(done, escape_markdown(text))
        if long and not offered:
            row.button("Cancel", key="cancel_work", type="tertiary", on_click=_cancel)
            offered = True

    try:
        with progress.reported_to(show):
            yield
    except Cancelled:
        row = place.container(horizontal=True, vertical_alignment="center")
        row.info("Cancelled, so this page is incomplete. Finished scores are kept.")
        row.button("Carry on", key="resume_work")
    except Exception:
        place.empty()
        raise
    else:
        place.empty()
