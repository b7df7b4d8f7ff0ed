"""Each example trains, exports and serves, and checks the served predictions itself."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import oracles
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ROOT = Path(__file__).parents[1]


def run(name, *arguments, **env):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    env = os.environ | env
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def test_the_tabular_example_and_its_walkthrough(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Served 4,000 rows" in run("tabular.py", "survey")
    page = (ROOT / "docs" / "walkthrough.md").read_text(encoding="utf-8")
    commands = re.findall(r"^dpmerge (?!app)(.*)", page, re.MULTILINE)
    assert len(commands) > 3
    for command in commands:
        status, _, error = cli(*shlex.split(command, comments=True))
        assert status == 0, (command, error)


def test_the_lora_example(tmp_path, hub):
    """On a tiny base, since the tests use no network."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = re.findall("[a-z]+", (ROOT / "examples" / "text_lora.py").read_text(encoding="utf-8"))
    words = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    folder = hub("acme/tiny")
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)).save_pretrained(
        folder
    )
    cache = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert "Served 200 tickets" in run("text_lora.py", tmp_path / "out", "acme/tiny", **cache)


def test_the_mlflow_example(tmp_path, tracking_uri):
    out = run("mlflow_round_trip.py", tmp_path, MLFLOW_TRACKING_URI=tracking_uri)
    assert "Served models:/digits/1" in out
    import mlflow

    client = mlflow.MlflowClient(tracking_uri)
    ids = [client.get_experiment_by_name("digits example").experiment_id]
    [watched] = client.search_runs(ids, "run_name = 'watched'")
    assert watched.data.metrics["dpmerge_epsilon"] == pytest.approx(oracles.pld((3, 0.1, 50)), 0.01)


def test_peft_imports_with_no_help():
    subprocess.run([sys.executable, "-c", "import peft"], check=True)
