"""Large downloads, streamed from disk. Streamlit's own would hold three copies in memory."""

import hmac
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import streamlit as st
from cachetools import LRUCache
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from dpmerge_core.common.errors import InputError
from dpmerge_ui.live.component import ROOT

_SECRET = secrets.token_bytes(32)


@dataclass(frozen=True)
class _Offer:
    file: Path
    write: Callable[[Path], object] | None


_offers: LRUCache[str, _Offer] = LRUCache(256)
_lock = threading.Lock()


def button(label: str, file: Path, write: Callable[[Path], object] | None = None) -> None:
    """With `write`, the file is made at the click, and removed once it is sent."""
    token = hmac.new(_SECRET, bytes(file), "sha256").hexdigest()
    with _lock:
        _offers[token] = _Offer(file, write)
    st.link_button(label, f"{ROOT}/download/{token}", type="primary", icon=":material/download:")


def _send(request: Request) -> Response:
    with _lock:
        offer = _offers.get(request.path_params["token"])
    if offer is None or not (offer.write or offer.file.exists()):
        return PlainTextResponse("This download has expired. Reload dpmerge's page.", 404)
    file, cleanup = offer.file, None
    if offer.write:
        file = file.with_stem(secrets.token_hex(8))
        try:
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
