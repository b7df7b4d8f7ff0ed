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
import planned
import planned_runs
import planned_sites
import plots
import portfolios
import splits
import stacked
import study
import summary
from planned_tasks import Task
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


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_stacked_runs_take_the_steps_of_opacus(kind):
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    rows, first = blobs(60), stacked.start((6, 5, 3), 0)
    rates = torch.tensor([[0.1, 0.3, 0.2], [0.5, 0.1, 0.4]])
    ours = stacked.train(first, rows, 1, 0 * rates, rates, [3], 0, kind is torch.optim.Adam)
    for run, schedule in enumerate(rates.tolist()):
        model = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3))
        for linear, (layer,) in zip(model[::2], first, strict=True):
            linear.load_state_dict({"weight": layer[:, :-1], "bias": layer[:, -1]})
        private = GradSampleModule(model)
        optimizer = DPOptimizer(
            kind(model.parameters()), noise_multiplier=0, max_grad_norm=1, expected_batch_size=60
        )
        for rate in schedule:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            nn.functional.cross_entropy(private(rows.x), rows.y).backward()
            optimizer.step()
        for linear, layer in zip(model[::2], ours, strict=True):
            theirs = torch.column_stack([linear.weight, linear.bias])
            torch.testing.assert_close(layer[run, 0], theirs, atol=1e-4, rtol=1e-3)


def test_stacked_runs_add_each_steps_own_noise():
    # With inputs of zero, only noise moves the weights.
    rows = splits.Rows(torch.zeros(40, 2000), torch.arange(40) % 3)
    first = stacked.start((2000, 3), 0)
    sigmas, rates = torch.tensor([[3.0, 1], [1, 4]]), torch.tensor([[1.0, 4], [5, 3]])
    (layer,) = stacked.train(first, rows, 0.25, sigmas, rates, [2], 0)
    moved = (layer[:, 0] - first[0])[..., :-1].flatten(1)
    assert moved.std(1).tolist() == pytest.approx([5 / 10, 13 / 10], rel=0.04)


def test_unspent_is_the_widest_gap():
    assert planned.unspent([1, 2, 2.5], 3) == 0.5
    assert planned.unspent([1, 1.25], 5) == 0.75


@pytest.mark.slow
def test_a_planned_study_chooses_nothing_by_its_test_rows(tmp_path):
    def measured(test):
        data = splits.split(blobs(600), test, 200)
        task = Task("Tiny", data, tmp_path / str(test.y[0].item()), (), 1, sample_rate=1, steps=64)
        return task, planned.measure(task, (0, 1))

    rows = blobs(150, 1)
    task, found = measured(rows)
    shifted = [measured(splits.Rows(rows.x, (rows.y + by) % 3))[1] for by in (1, 2)]
    # The same models meet each row's prediction under exactly one of the three labellings.
    for field in ("planned", "retrained", "separate"):
        assert sum(getattr(one, field) for one in (found, *shifted)) == pytest.approx(1)
    assert found.planned[-1].min() > 0.85
    # With full batches, ε depends on the sum of 1/σ² alone.
    assert planned.precision(found.plan, 5) == pytest.approx(1, rel=0.003)
    assert "| Tiny |" in planned.markdown([found])
    planned.plot([found], tmp_path / "plot.png")

    cut = planned_runs.up_to(1, found.plan, [torch.tensor([s.epsilon for s in found.plan.stages])])
    assert 0.95 < cut[0][-1] <= 1
    assert min(planned_sites.compare(task, 5, (0,)).average) > 0.85
    assert planned_sites.certified(task, 1, disjoint=True) == pytest.approx(1, rel=0.002)
    assert planned_sites.certified(task, 1, disjoint=False) > 2
