"""Entry point: `streamlit run app.py`, or `dpmerge app`."""

from pathlib import Path

import streamlit as st
from starlette.middleware import Middleware

from dpmerge_ui.live.routes import routes
from dpmerge_ui.shell import downloads, frame


def main() -> None:
    frame.run(Path(__file__).parent / "pages")


app = st.App(
    main,
    routes=[*routes(), downloads.route()],
    middleware=[Middleware(frame.WorkspaceCookie)],
    on_script_error=frame.show_error,
)
