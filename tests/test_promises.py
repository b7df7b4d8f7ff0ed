"""Programs written against a release keep working, and what it stored opens whole."""

import argparse
import inspect
import json
import re
import shlex
import shutil
from operator import attrgetter
from pathlib import Path

import pytest
from pytest import approx

import dpmerge
from dpmerge_core.audit import hidden_state
from dpmerge_core.cli import build_parser
from dpmerge_core.common import storage
from dpmerge_core.formats.assessment import to_json
from dpmerge_core.release import assessment
from dpmerge_core.workspace import packing, store

RELEASE = Path(__file__).with_name("fixtures") / "release-1"
INTERFACE = json.loads((RELEASE / "interface.json").read_text(encoding="utf-8"))
# Sentences may be reworded, and warnings added.
PROSE = {"message", "notes", "assumptions", "warnings"}


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def assert_keeps(now, then, where="", free=PROSE):
    """Every key is still there, with its value."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where}.{key}"
            if key not in free:
                assert_keeps(now[key], value, f"{where}.{key}", free)
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for at, (ours, theirs) in enumerate(zip(now, then, strict=True)):
            assert_keeps(ours, theirs, f"{where}[{at}]", free)
    else:
        assert now == (approx(then, rel=1e-3) if isinstance(then, float) else then), where


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A copy of the released files, as the working directory."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))
    return Path()


@pytest.fixture
def old_ledger(released, home):
    shutil.copyfile("ledger.sqlite", home / "ledger.sqlite")


def test_the_released_files_are_untouched():
    for line in (RELEASE / "SHA256SUMS").read_text().splitlines():
        digest, name = line.split()
        assert storage.sha256(RELEASE / name) == digest, name


def test_every_call_takes_what_it_took():
    for name in INTERFACE["names"]:
        assert attrgetter(name)(dpmerge)
    for name, then in INTERFACE["calls"].items():
        now = dict(inspect.signature(attrgetter(name)(dpmerge)).parameters)
        order = list(now)
        for at, (argument, kind, default) in enumerate(then):
            one = now.pop(argument)
            assert one.kind.name == kind, (name, argument)
            assert kind != "POSITIONAL_OR_KEYWORD" or order[at] == argument, (name, argument)
            assert default is None or repr(one.default) == default, (name, argument)
        assert all(new.default is not new.empty for new in now.values()), name


def parsers(parser):
    yield parser.prog, parser._actions
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for inner in action.choices.values():
                yield from parsers(inner)


def test_every_command_takes_what_it_took():
    now = dict(parsers(build_parser()))
    for command, then in INTERFACE["commands"].items():
        options = {flag: action for action in now[command] for flag in action.option_strings}
        assert options.keys() >= set(then["options"]), command
        required = {(*a.option_strings, a.dest)[0] for a in now[command] if a.required}
        assert required <= set(then["required"]), command
        for flag, choices in then["choices"].items():
            assert set(options[flag].choices) >= set(choices), (command, flag)


@pytest.mark.parametrize("path", sorted(RELEASE.glob("commands/*")), ids=lambda path: path.stem)
def test_every_command_prints_what_it_printed(old_ledger, cli, path):
    then = read(path)
    # Disjoint parts now lower a joint figure. Without them, every value must be what it was.
    table = Path("runs/runs.csv")
    table.write_text(re.sub(",(part|jan|feb),", ",", table.read_text()))
    status, out, _ = cli(*shlex.split(then["command"]))
    assert status == then["status"]
    now = json.loads(out)
    if path.stem == "solve":
        # It now leaves out a model that added ε and nothing else. The old merge keeps its figures.
        old = then["output"]
        assert now["accuracy"] >= old["accuracy"]
        assert now["certified"]["pld"] <= old["certified"]["pld"]
        weights = ",".join(map(repr, old["weights"]))
        again = cli("account", "runs", "--method", old["method"], "--weights", weights, "--json")
        assert_keeps(
            now,
            {key: old[key] for key in ("gain", "held_out")},
            free={"value", "margin", "accuracy"},
        )
        now |= json.loads(again[1]) | {key: old[key] for key in ("gain", "held_out")}
    assert_keeps(now, then["output"])


def test_the_old_chain_holds_and_can_be_extended(old_ledger, cli):
    datasets = read(RELEASE / "commands/ledger-show.json")["output"]["datasets"]
    hashes = {entry["number"]: entry["hash"] for one in datasets for entry in one["entries"]}
    assert cli("ledger", "add", "Patients", "--note", "More counts", "--rho", 0.001)[0] == 0
    status, out, _ = cli("ledger", "verify", "--head", hashes[max(hashes)])
    assert status == 0 and f"{len(hashes) + 1} entries" in out


@pytest.mark.parametrize("name", ["average", "draw", "override", "p", "q"])
def test_a_bundle_verifies(name):
    checked = dpmerge.verify(RELEASE / "bundles" / name)
    stated = read(RELEASE / "bundles" / name / "public/certificate.json")
    assert checked.ok and checked.delta == stated["delta"]
    assert checked.certified.epsilon == approx(stated["certified"]["epsilon"], rel=1e-3)


@pytest.mark.parametrize("name", ["average", "draw", "override", "p"])
def test_a_bundles_command_repeats_it_for_free(old_ledger, cli, name):
    before = cli("ledger", "show", "--json")[1]
    record = read(RELEASE / "bundles" / name / "internal/record.json")
    assert cli(*shlex.split(record["command"])[1:], "--no-report")[0] == 0
    assert cli("ledger", "show", "--json")[1] == before
    free = PROSE | {"created", "override", "all_in"}
    assert_keeps(read(Path("export/internal/record.json")), record, free=free)
    free |= {"format_version", "key", "software", "sha256"}
    then = read(RELEASE / "bundles" / name / "public/certificate.json")
    assert_keeps(read(Path("export/public/certificate.json")), then, free=free)


def test_a_discount_that_was_wrongly_given_is_not_given_again(old_ledger, cli):
    command = shlex.split(read(RELEASE / "bundles/q/internal/record.json")["command"])[1:]
    status, _, error = cli(*command, "--no-report")
    assert status == 1 and "--override" in error
    before = cli("ledger", "show", "--json")[1]
    assert cli(*command, "--no-report", "--override", "It has shipped")[0] == 0
    assert cli("ledger", "show", "--json")[1] != before


def test_the_workspace_opens_whole(released):
    space = store.Workspace("one")
    packing.unpack(space, released / "workspace.dpmerge")
    shutil.unpack_archive("workspace.dpmerge", "unzipped", "zip")
    then = read(Path("unzipped/workspace.json"))
    assert_keeps(read(space.state_file), then, free={"previous_rows", "format_version"})
    portfolio = space.draft().portfolio
    assert portfolio.names == ("a", "b", "c", "d", "e")
    evaluation = dpmerge.account(portfolio, dpmerge.Merge("lc", [2, 1, 0, 0, 0]))
    assert space.state.audits["own"].about == hidden_state.subject(evaluation)


def test_the_assessment_opens_whole(released, cli):
    found = to_json(assessment.read(released / "assessment.json"))
    assert_keeps(json.loads(found), read(released / "assessment.json"), free={"format_version"})
    merge = ("--method", "lc", "--weights", "2,1,0,0,0")
    assert (
        cli("report", "runs", *merge, "--assessment", "assessment.json", "--out", "r.pdf")[0] == 0
    )
