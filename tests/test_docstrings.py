"""Every public function says what its arguments are, and has an example that runs."""

import doctest
import inspect
import warnings

import pytest
import torch
from helpers import digits
from opacus import PrivacyEngine

import dpmerge

PUBLIC = [getattr(module, name) for module in (dpmerge, dpmerge.ledger) for name in module.__all__]
CALLS = [dpmerge.Merge, *filter(inspect.isfunction, PUBLIC)]


def made_private():
    engine, model = PrivacyEngine(), torch.nn.Linear(64, 10)
    data = torch.utils.data.TensorDataset(*digits()[:2])
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.5),
        data_loader=torch.utils.data.DataLoader(data, batch_size=140),
        noise_multiplier=2.0,
        max_grad_norm=1.0,
    )
    return {"engine": engine, "model": model, "optimizer": optimizer, "loader": loader}


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_its_example_runs(tmp_path, home, demo_cache, cli, monkeypatch, call):
    for argument in inspect.signature(call).parameters:
        assert f"{argument}: " in call.__doc__, argument
    (home / "demo").symlink_to(demo_cache)
    monkeypatch.chdir(tmp_path)
    cli("demo", "runs")
    with warnings.catch_warnings(action="ignore"):
        names = {"dpmerge": dpmerge, "torch": torch, **made_private()}
        example = doctest.DocTestParser().get_doctest(call.__doc__, names, call.__name__, None, 0)
        result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
