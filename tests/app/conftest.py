import sys

import pytest
from browsing import server


@pytest.fixture(scope="session")
def app_home(tmp_path_factory, demo_cache):
    folder = tmp_path_factory.mktemp("app") / "home"
    folder.mkdir()
    (folder / "demo").symlink_to(demo_cache)
    return folder


@pytest.fixture(scope="session")
def url(app_home):
    with server([sys.executable, "-m", "dpmerge", "app"], app_home.parent) as address:
        yield address
