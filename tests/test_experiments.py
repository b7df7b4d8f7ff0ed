"""The experiments' own machinery, on a few synthetic rows."""

import copy
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import dpmerge

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks" / "experiments"))

import closed_form
import curves
import dpsgd
import features
import mean_estimation
import network
import plots
import portfolios
import splits
import study
import summary
from setting import Setting, climb


def blobs(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(count) % 3
    return splits.Rows(torch.randn(count, 6, generator=generator) + 3 * torch.eye(6)[y], y)


def tiny(**more):
    return Setting(
        "tiny", "Tiny", splits.split(blobs(1000), blobs(100, 1)), lambda: nn.Linear(6, 3),
        sample_rate=1, steps=10, inputs=(1, 2, 4), targets=(3,), seeds=1, first_rate=1, **more,
    )  # fmt: skip


@pytest.mark.parametrize("rate", [1, 0.3])
def test_closed_form_steps_equal_those_of_opacus(rate):
    linear, recipe = nn.Linear(6, 3), dpsgd.Recipe(1.5, rate, 20, 0.7)
    # Only a bare layer takes the closed form.
    wrapped = nn.Sequential(copy.deepcopy(linear))
    ours, theirs = (
        dpsgd.train(model, blobs(90), recipe, torch.Generator().manual_seed(1))
        for model in (linear, wrapped)
    )
    assert list(ours) == list(range(2, 21, 2))
    for step, weights in ours.items():
        for key, value in weights.items():
            torch.testing.assert_close(value, theirs[step][f"0.{key}"])


def test_runs_share_their_start_and_not_their_noise():
    setting = tiny()

    def twice(learning_rate):
        recipe = dpsgd.Recipe(1, 1, 10, learning_rate)
        return [setting.run(recipe, 0)[10]["weight"] for _ in range(2)]

    assert torch.equal(*twice(0))
    assert not torch.equal(*twice(1))


def test_a_stored_run_is_reused_for_its_own_recipe_only(tmp_path):
    setting = tiny(store=tmp_path)
    first, again, other = (setting.run(dpsgd.Recipe(s, 1, 10, 1), 0)[10] for s in (1, 1, 2))
    assert torch.equal(first["weight"], again["weight"])
    assert not torch.equal(first["weight"], other["weight"])


@pytest.mark.parametrize("best", [1 / 16, 1, 32])
def test_tuning_leaves_the_first_grid(best):
    assert climb(lambda rate: -abs(math.log(rate / best)), 1) == best


def test_preprocessing_does_not_depend_on_the_private_rows():
    train, test = blobs(100), blobs(10, 1)
    before = splits.split(train, test)
    train.x[0] += 50
    assert torch.equal(splits.split(train, test).train.x[1:], before.train.x[1:])
    assert (len(before.train.y), len(before.validation.y)) == (90, 10)


def test_missing_data_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"mnist\.npz.*x_train"):
        splits.read(tmp_path / "mnist.npz")


def test_dpmerge_runs_the_resnet_as_it_was_trained(tmp_path):
    model, x = network.resnet18(4), torch.randn(12, 3, 32, 32)
    rows = splits.Rows(x, torch.arange(12) % 10)
    weights = dpsgd.train(model, rows, dpsgd.Recipe(0.1, 1, 1, 0.1))[1]
    columns = {"sigma": 0.1, "q": 1, "steps": 1, "norm_groups": network.GROUPS}
    portfolio = portfolios.write(tmp_path, {"net": (weights, columns)})
    said = splits.Rows(x, model(x).argmax(1)).save(tmp_path / "validation.npz")
    merge = dpmerge.Merge("lc", [1])
    assert dpmerge.account(portfolio, merge, validation=dpmerge.load_validation(said)).accuracy == 1


def test_features_are_the_heads_inputs_and_are_computed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "GROUPS", 1)
    downloads = [network.resnet18(1).state_dict()]
    monkeypatch.setattr(features, "_download", downloads.pop)
    images = torch.randint(256, (3, 3, 8, 8), dtype=torch.uint8)
    first = features.cached(images, 32, tmp_path)
    assert first.shape == (3, 8)
    assert torch.equal(features.cached(images, 32, tmp_path), first)


def test_mean_estimation_follows_its_closed_form(tmp_path):
    problem = mean_estimation.Problem(records=200, dimensions=800)
    errors = mean_estimation.measure(problem, [0.9], 2, tmp_path)
    portfolio, sigmas = dpmerge.load_portfolio(tmp_path), problem.sigmas
    lc, rs = (
        mean_estimation.best_weights(portfolio, sigmas, basis, "pld", 0.9)
        for basis in (curves.LC, curves.RS)
    )
    assert lc**2 @ sigmas**2 == pytest.approx(closed_form.lc_variance(sigmas, 0.9), rel=0.01)
    assert rs @ sigmas**2 == pytest.approx(closed_form.rs_variance(sigmas, 0.9), rel=0.01)
    for basis in (curves.LC, curves.RS):
        # The noise is unseeded, and this allows seven of its standard errors.
        expected = pytest.approx(problem.expected_error(basis, 0.9), rel=0.25)
        assert np.mean(errors[basis, "pld", 0.9]) == expected
    assert "4 of 4" in mean_estimation.markdown(problem, errors, (0.9,))
    mean_estimation.plot(problem, errors, [0.9], tmp_path / "plot.png")


def test_a_study_leaves_a_portfolio_that_opens_with_scores(tmp_path):
    found = study.run(tiny(), tmp_path)
    assert found.misses[curves.RS] < 0.01 and found.misses[curves.STEPWISE] < 0.01
    assert found.misses[curves.LC] > 0.2
    assert max(found.trials[0].pld_over_rdp) < 1
    assert "| Tiny | 3 |" in summary.markdown([found])
    plots.frontiers([found], tmp_path / "plot.png")

    opened = dpmerge.account(
        dpmerge.load_portfolio(tmp_path / "tiny"),
        dpmerge.Merge("lc", [0, 0, 1]),
        validation=dpmerge.load_validation(tmp_path / "tiny" / "validation.npz"),
    )
    assert opened.certified.epsilon == pytest.approx(4, rel=0.01)
    assert opened.accuracy > 0.7 and not opened.warnings
