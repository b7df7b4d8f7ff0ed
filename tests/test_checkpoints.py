import argparse
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import account, codes, portfolio, row, save, train
from safetensors.torch import save_file
from torch import nn

from dpmerge import InputError
from dpmerge_core.portfolio.checkpoint import read_checkpoint
from dpmerge_core.portfolio.tensors import load_tensors
from dpmerge_core.steps import Phase


class Settings:
    """A class of the user's own script."""


@pytest.mark.parametrize(
    "wrap",
    [
        lambda sd: sd,
        lambda sd: {f"_module.{k}": v for k, v in sd.items()},
        lambda sd: {f"module._orig_mod._module.{k}": v for k, v in sd.items()},
        lambda sd: {"model": sd, "epoch": 3, "loss": torch.tensor(0.2)},
        lambda sd: {
            "my_net": sd,
            "rng_state": torch.get_rng_state(),
            "optimizer": {"m": sd["bias"]},
        },
        lambda sd: {"checkpoint": {"state_dict": sd, "ema": {"bias": sd["bias"] * 2}}},
        lambda sd: {**sd, "epoch": 3, "best": torch.tensor(0.9)},
        lambda sd: {
            "state_dict": sd,
            "epsilon": np.float64(1),
            "curve": np.arange(3),
            "own": Settings(),
            "args": argparse.Namespace(out=Path("x"), device=torch.device("cpu")),
        },
    ],
)
def test_the_weights_are_found_and_keep_their_fingerprint(tmp_path, wrap):
    weights = save(tmp_path / "plain.pt").state_dict()
    torch.save(wrap(weights), tmp_path / "wrapped.pt")
    torch.testing.assert_close(load_tensors(tmp_path / "wrapped.pt"), dict(weights), rtol=0, atol=0)
    assert len({read_checkpoint(path).fingerprint for path in tmp_path.glob("*.pt")}) == 1


def test_the_fingerprint_survives_other_formats(tmp_path):
    weights = save(tmp_path / "a.pt").state_dict()
    save_file(weights, tmp_path / "b.safetensors")
    np.savez(tmp_path / "c.npz", **{k: v.double().numpy() for k, v in weights.items()})
    torch.save(weights, tmp_path / "d.pt", _use_new_zipfile_serialization=False)
    assert len({read_checkpoint(path).fingerprint for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("accountant", ["rdp", "prv", "gdp"])
def test_history_and_optimizer_from_every_accountant(tmp_path, accountant):
    train(tmp_path / "a.pt", accountant=accountant, epochs=1)
    (model,) = portfolio(tmp_path, {"file": "a.pt"}).models
    assert model.run.phases == (Phase(2.0, 0.1, 10),)
    assert (model.fields["optimizer"], model.fields["learning_rate"]) == ("sgd", 1.0)
    assert model.sampling_assumed


@pytest.mark.parametrize("legacy", [False, True])
def test_a_pickle_runs_nothing(tmp_path, legacy):
    class MakesAFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    contents = {"state_dict": nn.Linear(2, 2).state_dict(), "extra": MakesAFolder()}
    torch.save(contents, tmp_path / "a.pt", _use_new_zipfile_serialization=not legacy)
    with pytest.raises(InputError, match=r"a\.pt"):
        read_checkpoint(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: {"model": m, "epoch": 1}])
def test_a_whole_module_is_refused_with_the_line_that_resaves_it(tmp_path, wrap):
    torch.save(wrap(nn.Linear(2, 2)), tmp_path / "a.pt")
    with pytest.raises(
        InputError, match=r"a\.pt: this is a whole pickled module.*\.state_dict\(\)"
    ):
        read_checkpoint(tmp_path / "a.pt")


@pytest.mark.parametrize(
    "spoil", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b"a,b\n1,2\n"]
)
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_a_damaged_file_is_named(tmp_path, name, spoil):
    (save_file if "safe" in name else torch.save)(nn.Linear(9, 9).state_dict(), tmp_path / name)
    (tmp_path / name).write_bytes(spoil((tmp_path / name).read_bytes()))
    with pytest.raises(InputError, match=f"{name}: .*cut short"):
        read_checkpoint(tmp_path / name)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ({"weight": torch.tensor([[math.nan]])}, "'weight' holds NaN"),
        ({"epoch": 3}, "it holds no model weights"),
    ],
)
def test_unusable_contents_are_named(tmp_path, contents, words):
    torch.save(contents, tmp_path / "a.pt")
    with pytest.raises(InputError, match=f"a.pt: {words}"):
        read_checkpoint(tmp_path / "a.pt")


def test_batchnorm_statistics_void_epsilon_unless_frozen(tmp_path):
    save(tmp_path / "a.pt", lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    result = account(portfolio(tmp_path, row("a", file="a.pt")))
    assert (result.certified.epsilon, codes(result)) == (math.inf, {"batchnorm"})
    assert account(
        portfolio(tmp_path, row("a", file="a.pt", frozen_batchnorm="yes"))
    ).certified.finite
