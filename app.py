"""Entry point: `streamlit run app.py`, or `dpmerge app`."""

from pathlib import Path

import streamlit as st
from starlette.middleware import Middleware

from dpmerge_ui import downloads, shell
from dpmerge_ui.live.routes import routes


def main() -> None:
    shell.run(Path(__file__).parent / "pages")


app = st.App(
    main,
    routes=[*routes(), downloads.route()],
    middleware=[Middleware(shell.WorkspaceCookie)],
    on_script_error=shell.show_error,
)
