"""The Cancel button, and what a page can still do after it."""

import shutil
import sys
from pathlib import Path

import pytest
import streamlit as st
from browsing import expect, server, settle, visitor
from small_mlps import write
from streamlit.testing.v1 import AppTest

from dpmerge_core.common import progress
from dpmerge_core.workspace.store import Workspace
from dpmerge_ui.shell import working

PAGE = """
import pathlib, time
import streamlit as st
from dpmerge_core.common import progress
from dpmerge_ui.shell import working

def work(text):
    for _ in progress.track(range(10_000), text):
        time.sleep(0.05 * pathlib.Path("slow").exists())

with working.shown_in(st.empty()):
    if st.button("Search") or st.session_state.get(working.UNFINISHED):
        st.session_state[working.UNFINISHED] = True
        work("Searching…")
        st.text("Found")
    if "scored" not in st.session_state:
        work("Scoring…")
        st.session_state["scored"] = True
    st.text("The whole page")
"""


def framed(root):
    from dpmerge_ui.shell import frame

    frame.run(root / "pages")


def cancelled_app(portfolio, monkeypatch):
    """Its next run stops at any work that reports progress."""
    monkeypatch.setenv("DPMERGE_PORTFOLIO", str(portfolio))
    monkeypatch.setattr(working, "_LONG_SECONDS", -1)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", -1)
    app = AppTest.from_function(framed, args=(Path(__file__).parents[2],), default_timeout=120)
    app.session_state[working._CANCELLED] = True
    return app


def test_the_navigation_is_drawn_although_the_models_were_not_read(tmp_path, monkeypatch):
    drawn, draw = [], st.navigation
    monkeypatch.setattr(st, "navigation", lambda *a, **k: drawn.append(a) or draw(*a, **k))
    app = cancelled_app(write(tmp_path), monkeypatch).run()
    assert "Cancelled" in app.info[0].value and drawn and not app.exception


def test_a_portfolio_whose_opening_was_cancelled_opens_later(tmp_path, monkeypatch):
    (folder := tmp_path / "runs").mkdir()
    zipped = shutil.make_archive(tmp_path / "runs", "zip", write(folder))
    app = cancelled_app(zipped, monkeypatch).run()
    assert "Cancelled" in app.info[0].value
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 1e9)
    app.button(key="resume_work").click().run()
    assert len(Workspace(app.session_state["workspace_name"]).state.rows) == 3


@pytest.mark.slow
def test_a_page_and_a_search_can_be_cancelled(tmp_path):
    (tmp_path / "page.py").write_text(PAGE, encoding="utf-8")
    (slow := tmp_path / "slow").touch()
    command = [sys.executable, "-m", "streamlit", "run", "page.py"]
    command += ["--server.address", "127.0.0.1", "--browser.gatherUsageStats", "false"]
    with server(command, tmp_path, "--server.port") as url, visitor(url) as page:
        cancel, whole = page.get_by_role("button", name="Cancel"), page.get_by_text("whole page")
        expect(page.get_by_text("Scoring…")).to_be_visible()
        cancel.click()
        expect(page.get_by_text("Cancelled, so this page is incomplete")).to_be_visible()
        settle(page)
        expect(whole).to_have_count(0)
        slow.unlink()
        page.get_by_role("button", name="Carry on").click()
        expect(whole).to_be_visible()

        slow.touch()
        page.get_by_role("button", name="Search").click()
        expect(cancel).to_be_visible()
        cancel.click()
        settle(page)
        expect(whole).to_be_visible()
        for text in ("Found", "Cancel", "Searching…"):
            expect(page.get_by_text(text)).to_have_count(0)
