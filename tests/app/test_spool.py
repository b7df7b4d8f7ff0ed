"""Streamlit's own upload route, behind the middleware that keeps files on disk."""

import io
import time
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.testclient import TestClient
from streamlit import config, runtime
from streamlit.runtime.memory_uploaded_file_manager import MemoryUploadedFileManager
from streamlit.web.server.starlette.starlette_routes import create_upload_routes

from dpmerge import InputError
from dpmerge_ui.shell import spool

ADDRESS = "/_stcore/upload_file/tab/one"
LIMIT = 2 * 2**20


@pytest.fixture
def site(monkeypatch):
    options = {
        "server.maxUploadSize": 2,
        "server.enableXsrfProtection": False,
        "server.disconnectedSessionTTL": 0,
    }
    usual = config.get_option
    for owner in (config, spool.st):
        monkeypatch.setattr(owner, "get_option", lambda key: options.get(key, usual(key)))
    sessions, manager = {"tab"}, MemoryUploadedFileManager("/_stcore/upload_file")
    server = SimpleNamespace(is_active_session=sessions.__contains__)
    monkeypatch.setattr(runtime, "get_instance", lambda: server)
    routes = create_upload_routes(server, manager, None)

    def widget():
        """What `st.file_uploader` would return."""
        [record] = manager.get_files("tab", ["one"])
        file = io.BytesIO(record.data)
        file.name = record.name
        return file

    with TestClient(Starlette(routes=routes, middleware=[Middleware(spool.Spooler)])) as client:

        def put(content, name="a.pt", address=ADDRESS):
            return client.put(address, files={"file": (name, content)}).status_code

        yield SimpleNamespace(
            put=put, widget=widget, client=client, options=options, sessions=sessions
        )
    spool._close(list(spool._held))


@pytest.mark.parametrize("name", ["a.pt", "runs/größe 1.pt"])
def test_streamlit_holds_a_ticket_and_the_page_reads_the_file(site, name):
    content = bytes(range(256)) * 6000
    assert site.put(content, name) == 204
    assert len(site.widget().getvalue()) < 100
    (found, first), (_, second) = spool.opened(site.widget()), spool.opened(site.widget())
    assert found == name and first.read(1000) == content[:1000]
    assert second.read() == content and first.read() == content[1000:]


@pytest.mark.parametrize(("size", "status"), [(LIMIT, 204), (LIMIT + 1, 413), (2 * LIMIT, 413)])
def test_the_limit_is_on_the_file_alone(site, size, status):
    assert site.put(bytes(size)) == status
    assert len(spool._held) == (status == 204)


def test_a_file_that_looks_like_a_ticket_is_only_a_file(site):
    site.put(b"secret")
    ticket = site.widget().getvalue()
    site.put(ticket)
    assert spool.opened(site.widget())[1].read() == ticket
    assert len(spool._held) == 1


def test_what_streamlit_refuses_is_not_kept(site):
    assert site.put(b"x", address="/_stcore/upload_file/stranger/one") == 400
    assert site.client.put(ADDRESS, data={"field": "no file"}).status_code == 400
    site.options["server.enableXsrfProtection"] = True
    assert site.put(b"x") == 403
    assert not spool._held


@pytest.mark.parametrize("ending", ["taken in", "removed", "session over"])
def test_a_file_is_let_go(site, ending):
    site.put(bytes(LIMIT))
    file, [held] = site.widget(), spool._held.values()
    if ending == "taken in":
        spool.discard(file)
    elif ending == "removed":
        site.client.delete(ADDRESS)
    else:
        site.sessions.clear()
        deadline = time.monotonic() + 30
        while not held.file.closed and time.monotonic() < deadline:
            time.sleep(0.1)
    assert held.file.closed
    with pytest.raises(InputError, match=r"a\.pt: this upload has expired"):
        spool.opened(file)[1].read()
