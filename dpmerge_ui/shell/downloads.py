"""Large downloads, streamed from disk. Streamlit's own would hold three copies in memory."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import streamlit as st
from cachetools import LRUCache
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from dpmerge_core.common.errors import InputError
from dpmerge_ui.live.component import ROOT


@dataclass(frozen=True)
class _Offer:
    file: Path
    write: Callable[[Path], object]


_offers: LRUCache[str, _Offer] = LRUCache(256)
_lock = threading.Lock()


def _offered(file: Path, write: Callable[[Path], object]) -> str:
    """Each offer has an address of its own, so that no tab gets another's file."""
    token = secrets.token_hex(32)
    with _lock:
        _offers[token] = _Offer(file, write)
    return f"{ROOT}/download/{token}"


def button(label: str, file: Path, write: Callable[[Path], object]) -> None:
    """The file is made at the click, and removed once it is sent."""
    st.link_button(label, _offered(file, write), type="primary", icon=":material/download:")


def after_saving(
    label: str, file: Path, write: Callable[[Path], object],
    kind: Literal["primary", "secondary", "tertiary"],
) -> None:  # fmt: skip
    """For pages that are typed on. The click reruns the page, which saves the last answer first."""
    if st.button(label, type=kind, icon=":material/download:"):
        link = f"{{href: '{_offered(file, write)}', download: ''}}"
        start = f"Object.assign(document.createElement('a'), {link}).click()"
        st.html(f"<script>{start}</script>", unsafe_allow_javascript=True, width="content")
        st.toast("The download is being made.")


def _send(request: Request) -> Response:
    with _lock:
        offer = _offers.get(request.path_params["token"])
    if offer is None:
        return PlainTextResponse("This download has expired. Reload dpmerge's page.", 404)
    file = offer.file.with_stem(secrets.token_hex(8))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        offer.write(file)
    except (InputError, OSError) as error:
        file.unlink(missing_ok=True)
        return PlainTextResponse(f"{offer.file.name} could not be written: {error}", 500)
    cleanup = BackgroundTask(file.unlink, missing_ok=True)
    return FileResponse(
        file, filename=offer.file.name, headers={"Cache-Control": "no-store"}, background=cleanup
    )


def route() -> Route:
    return Route(f"{ROOT}/download/{{token}}", _send)
