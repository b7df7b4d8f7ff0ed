import os

import pytest
from teams import team_server


@pytest.fixture(scope="session")
def database(postgres):
    return postgres.new_database()


@pytest.fixture(scope="session")
def server(tmp_path_factory, database):
    env = {**os.environ, "DPMERGE_DATABASE_URL": database}
    with team_server(tmp_path_factory.mktemp("team"), env) as found:
        yield found


@pytest.fixture
def on_the_server(server, database, monkeypatch):
    """The test's own calls see the server's projects and its ledger."""
    monkeypatch.setenv("DPMERGE_HOME", str(server.home))
    monkeypatch.setenv("DPMERGE_DATABASE_URL", database)
