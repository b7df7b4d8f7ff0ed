"""The state that the pages share: the user's workspace, and what is computed from it."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import streamlit as st

from dpmerge_core import demo, storage
from dpmerge_core.frontier.combination import Combination
from dpmerge_core.frontier.selection import Selection
from dpmerge_core.messages import InputError
from dpmerge_core.models.scoring import Scorer, scorer_for
from dpmerge_core.portfolio import sources
from dpmerge_core.portfolio.validation import Validation, load_validation
from dpmerge_core.portfolio.values import Portfolio
from dpmerge_core.workspace import intake, store
from dpmerge_core.workspace.store import OWN, Workspace
from dpmerge_ui.shell import COOKIE


@dataclass(frozen=True)
class Loaded:
    """The portfolio on show. `validation` is None where the data cannot be used with it."""

    portfolio: Portfolio
    problems: tuple[str, ...] = ()
    validation: Validation | None = None
    validation_error: InputError | None = None

    @property
    def scorer(self) -> Scorer:
        return scorer_for(self.portfolio, self.validation)


def workspace() -> Workspace:
    if "workspace_name" not in st.session_state:
        token = st.context.cookies.get(COOKIE)
        name = str(token) if store.is_token(token) else store.new_token()
        if launched := os.environ.get("DPMERGE_PORTFOLIO"):
            # A workspace of its own, so that what the user uploaded earlier stays as it is.
            name += "-" + _launch_id(launched)
        st.session_state["workspace_name"] = name
        if launched and not (fresh := Workspace(name)).state_file.exists():
            with st.spinner("Opening your portfolio…"):
                intake.import_portfolio(fresh, Path(launched))
    return Workspace(st.session_state["workspace_name"])


@lru_cache(maxsize=1)
def _launch_id(launched: str) -> str:
    """Changes with the portfolio's files, so that edits show at the next start."""
    path = Path(launched)
    base, rows, _ = sources.discover(path)
    files = [sources.locate(base, row.cells["file"], path) for row in rows if "file" in row.cells]
    files += [sources.validation_in(base), *(f.with_suffix(".json") for f in files if f)]
    watched = [path] if path.suffix.lower() == ".zip" else [f for f in files if f and f.exists()]
    return hashlib.sha256(
        repr((launched, rows, [storage.stamp(f) for f in watched])).encode()
    ).hexdigest()[:12]


@contextmanager
def progress(text: str) -> Iterator[Callable[[float], object]]:
    """A progress bar that appears only if the work reports, and then goes."""
    slot = st.empty()
    try:
        yield lambda share: slot.progress(share, text)
    finally:
        slot.empty()


def load(space: Workspace) -> Loaded:
    state = space.state
    if state.source != OWN:
        with progress("Training the demo's four models with Opacus. This happens once.") as report:
            folder = demo.cached_demo(state.source, report)
        with st.spinner("Opening the demo…"):
            return _demo(folder)
    stamps = [
        (p.name, storage.stamp(p)) for p in sorted(space.files.rglob("*")) if p.name != "runs.csv"
    ]
    with st.spinner("Reading your files…"):
        loaded = _own(repr((space.folder, state.rows, state.notices, stamps)), space)
        if state.validation_file is None:
            return loaded
        stamp = storage.stamp(space.validation_folder / state.validation_file)
        key = repr((space.folder, stamp, state.validation_label, state.validation_public))
        return _with_validation(loaded, _validation(key, space))


@st.cache_resource(max_entries=len(demo.DEMOS), show_spinner=False)
def _demo(folder: Path) -> Loaded:
    return Loaded(
        sources.load_portfolio(folder), (), load_validation(folder / "validation.csv", public=True)
    )


@st.cache_resource(max_entries=8, show_spinner=False)
def _own(key: str, _space: Workspace) -> Loaded:
    try:
        draft = _space.draft()
    except InputError as error:
        return Loaded(Portfolio(()), (str(error),))
    return Loaded(draft.portfolio, tuple(dict.fromkeys(draft.problems.values())))


@st.cache_resource(max_entries=4, show_spinner=False)
def _validation(key: str, _space: Workspace) -> Validation | InputError | None:
    try:
        return _space.validation()
    except InputError as error:
        return error


def _with_validation(loaded: Loaded, data: Validation | InputError | None) -> Loaded:
    if isinstance(data, InputError):
        return replace(loaded, validation_error=data)
    scorer = scorer_for(loaded.portfolio, data)
    misfits = scorer.misfits()
    fits_none = misfits and not any(s.influence is not None for s in scorer.singles().values())
    return replace(
        loaded,
        validation=None if fits_none else data,
        validation_error=misfits[0] if misfits else None,
    )


@lru_cache(maxsize=8)
def _frontier_slot(scorer: Scorer, delta: float) -> dict[str, Any]:
    return {}


def frontiers(scorer: Scorer, delta: float) -> tuple[Combination, Selection]:
    slot = _frontier_slot(scorer, delta)
    if not slot:
        with progress("Measuring averages for the frontier…") as report:
            slot.update(lc=Combination(scorer, delta, report), rs=Selection(scorer, delta))
    return slot["lc"], slot["rs"]


def bound(key: str, value: object, on_change: Callable[[Workspace, Any], object]) -> dict[str, Any]:
    """Arguments that tie a widget to the workspace, which outlives page switches and refreshes."""
    if key not in st.session_state or st.session_state[key] != value:
        st.session_state[key] = value

    def changed() -> None:
        space = workspace()
        on_change(space, st.session_state[key])
        space.save()

    return {"key": key, "on_change": changed}
