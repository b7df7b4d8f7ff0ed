import re
from pathlib import Path

import pytest
import torch
from helpers import digits
from loops import epsilon_of, header

import dpmerge


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
def test_the_training_guide_does_what_it_says(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    planned, longer, recorded = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dpmerge_core.training.record._seeds_used", set())
    names = {
        "build_model": lambda: torch.nn.Linear(64, 10),
        "dataset": torch.utils.data.TensorDataset(*digits()[:2]),
    }
    exec(planned, names)
    result = dpmerge.account(dpmerge.load_portfolio("runs"), dpmerge.Merge("lc", [1] * 30))
    assert 1.99 < result.certified.epsilon <= 2 and not result.warnings
    assert result.to_json()["evidence"] == "watched"
    exec(longer, names)
    assert header("runs/heart-longer/heart-longer-000014.safetensors")["parent"] == "heart-000300"
    exec(recorded, names)
    together = dpmerge.account(dpmerge.load_portfolio("runs"), dpmerge.Merge("lc", [1] * 33))
    assert epsilon_of("recorded") == pytest.approx(together.certified.epsilon, rel=2e-3)
