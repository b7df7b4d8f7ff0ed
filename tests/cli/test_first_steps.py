"""init, dpmerge.toml, --best and --dry-run."""

import csv
import json
import shutil

import churn
import pytest
from helpers import ledger_state, save, train

import dpmerge

MERGE = "--method", "lc", "--weights", "1,1,0"


def said(result):
    return " ".join((result[1] + result[2]).split())


def test_init_drafts_what_the_files_hold_and_guesses_nothing(tmp_path, cli):
    train(tmp_path / "known.pt", sigma=2.5)
    save(tmp_path / "bare.pt")
    (tmp_path / "notes.json").write_text("{}")
    words = said(cli("init", tmp_path))
    bare, known = csv.DictReader((tmp_path / "runs.csv").read_text("utf-8-sig").splitlines())
    assert (known["noise_multiplier"], known["steps"], known["sampling"]) == ("2.5", "30", "")
    assert bare["file"] == "bare.pt" and bare["noise_multiplier"] == ""
    for part in ("bare: no ε yet", "noise_multiplier", "several times larger", "notes.json"):
        assert part in words
    (tmp_path / "runs.csv").write_text("name,file,sigma,q,steps\nmine,bare.pt,1,0.1,5\n")
    assert "Next:" in said(cli("init", tmp_path))
    assert dpmerge.load_portfolio(tmp_path).names == ("mine",)


def test_init_remembers_the_flags(tmp_path, cli, monkeypatch):
    churn.write(tmp_path / "runs")
    (tmp_path / "prep.py").write_text("def f(t): return [[1] * 8] * len(t)")
    monkeypatch.chdir(tmp_path)
    cli("init", "runs", "--metric", "auc", "--preprocess", "prep.py:f", "--fitted-on", "public")
    monkeypatch.chdir("runs")
    cli("init", ".", "--group", "region")
    out = cli("account", ".", "--method", "lc", "--weights", "0,1", "--json")[1]
    assert len(json.loads(out)["by_group"]) == 2
    assert json.loads(out)["metric"]["name"] == "auc" and json.loads(out)["metric"]["value"] == 0.5


@pytest.fixture
def runs(tmp_path, trio):
    return shutil.copytree(trio, tmp_path / "runs")


def test_a_typed_flag_beats_the_commands_table_which_beats_the_top(runs, cli):
    (runs / "dpmerge.toml").write_text(
        'delta = 1e-7\nMethod = "LC"\nweights = [1, 0, 0]\n[account]\ndelta = 1e-6\njson = true'
    )
    assert json.loads(cli("account", runs)[1])["delta"] == 1e-6
    assert json.loads(cli("account", runs, "--delta", "1e-5")[1])["delta"] == 1e-5
    assert json.loads(cli("solve", runs, "--epsilon", 5, "--json")[1])["delta"] == 1e-7


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("detla = 1e-6", "Did you mean delta"),
        ("delta = 0,5", "not valid TOML"),
        ('metric = "f1"', "one of: accuracy"),
        ('override = "always"', "each time"),
        ('[export]\nacknowledge = ["same-run"]', "each time"),
    ],
)
def test_a_bad_toml_is_explained(runs, cli, text, words):
    (runs / "dpmerge.toml").write_text(text)
    status, _, error = cli("account", runs, *MERGE)
    assert status == 2 and "dpmerge.toml" in error and words in error


def test_a_folders_toml_runs_no_code_until_it_is_trusted(runs, cli):
    (runs / "nets.py").write_text(
        f"import torch\nopen({str(runs / 'ran')!r}, 'w').close()\nbuild = torch.nn.Linear"
    )
    (runs / "dpmerge.toml").write_text('model = "nets.py:build(64, 10)"')
    assert "--trust" in cli("account", runs, *MERGE)[2] and not (runs / "ran").exists()
    assert cli("account", runs, *MERGE, "--trust")[0] == cli("account", runs, *MERGE)[0] == 0
    (runs / "dpmerge.toml").write_text('tracking_uri = "sqlite:///other.db"')
    assert "--trust" in cli("account", runs, *MERGE)[2]
    (runs / "dpmerge.toml").write_text('out = "../other.pdf"')
    assert "--trust" in cli("report", runs, *MERGE)[2]


def test_best_exports_what_solve_finds(trio, tmp_path, cli):
    found = json.loads(cli("solve", trio, "--epsilon", 2, "--json")[1])
    assert (
        cli("export", trio, "--best", "--epsilon", 2, "--out", tmp_path / "out", "--no-report")[0]
        == 0
    )
    record = json.loads((tmp_path / "out/internal/record.json").read_text(encoding="utf-8"))
    assert record["weights"] == pytest.approx(found["weights"])
    assert cli("export", trio, "--best", "--epsilon", 0.001, "--out", tmp_path / "no")[0] == 1
    assert not (tmp_path / "no").exists()


@pytest.mark.parametrize("method", ["lc", "rs"])
def test_a_dry_run_states_what_the_export_then_does(trio, tmp_path, cli, method):
    command = "export", trio, "--method", method, "--weights", "1,1,0", "--out", tmp_path / "out"
    status, out, _ = cli(*command, "--dry-run", "--json")
    assert status == 0 and not ledger_state().entries and not list(tmp_path.iterdir())
    assert cli(*command, "--no-report")[0] == 0
    public, tried = tmp_path / "out/public", json.loads(out)
    real = json.loads((public / "certificate.json").read_text(encoding="utf-8"))
    assert tried["certificate"]["certified"] == real["certified"]
    assert tried["certificate"]["released_model"]["epsilon"] >= real["released_model"]["epsilon"]
    assert sorted(tried["files"]) == sorted(file.name for file in public.iterdir())


def test_a_dry_run_lists_every_obstacle(trio, cli):
    dpmerge.ledger.register("Digits", epsilon=0.5, delta=1e-5)
    result = cli("export", trio, *MERGE, "--dry-run", "--epsilon", 0.1, "--dataset", "Digits")
    blocking = said(result).partition("What would block it")[2]
    assert result[0] == 1 and "target" in blocking and "--override" in blocking
