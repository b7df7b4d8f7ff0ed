"""Reference files in formats that are easy to misread. They are kept outside the repository."""

import json
import shutil

import pytest
from helpers import account
from pytest import approx
from test_shared_data import DATA
from uploading import ROUTES, upload_folder

import dpmerge
from dpmerge_core.workspace.store import Workspace

CASES = DATA / "misread"
pytestmark = pytest.mark.skipif(
    not CASES.is_dir(), reason="no reference data: set DPMERGE_TEST_DATA"
)


@pytest.fixture(
    params=["alpha_pattern/runs", "pissa/runs", "label_order/runs"]
    + [f"sharded/{table}" for table in ("index", "folder", "first_shard")]
)
def case(request, tmp_path):
    """A copy of the case with one runs table, and what it should give."""
    name, table = request.param.split("/")
    folder = shutil.copytree(CASES / name, tmp_path / name, ignore=lambda *_: ["truth.json"])
    folder.chmod(0o700)
    for other in folder.glob("*.csv"):
        if other.stem not in (table, "validation"):
            other.unlink()
    return folder, json.loads((CASES / name / "truth.json").read_text())


def check(result, truth):
    assert result["accuracy"] == approx(truth["accuracy"], abs=1e-4)
    if "pld" in truth:
        assert truth["pld"] - 1e-4 <= result["certified"]["pld"] <= truth["pld"] * 1.001


@pytest.mark.parametrize("route", ROUTES)
def test_in_python_and_uploaded(case, route):
    folder, truth = case
    data = dpmerge.load_validation(next(folder.glob("validation.*")))
    weights = json.loads(f"[{truth['weights']}]")
    check(account(route(folder), truth["method"], weights, validation=data).to_json(), truth)


def test_on_the_command_line(case, cli):
    folder, truth = case
    merge = "--method", truth["method"], "--weights", truth["weights"]
    status, out, _ = cli("account", folder, *merge, "--json")
    assert status == 0
    check(json.loads(out), truth)


def test_one_ranks_part_is_refused_everywhere(cli):
    folder, words = CASES / "fsdp_shard", "one rank's part (a shard) of an FSDP"
    for more in ([], ["--model", f"{folder}/net.py:build"]):
        status, _, error = cli("account", folder, "--method", "lc", "--weights", "1", *more)
        assert status == 2 and words in error
    with pytest.raises(dpmerge.InputError, match="FSDP"):
        dpmerge.load_portfolio(folder)
    assert words in upload_folder(Workspace("one"), folder).errors[0]


@pytest.mark.parametrize("route", ROUTES)
def test_a_start_from_the_data_is_not_lost_on_the_way(route):
    assert account(route(CASES / "eva_init"), "lc", [0, 1]).certified.epsilon == float("inf")
