"""`watch(plan=...)`, against the noise that the loop really had."""

import doctest
import itertools

import numpy as np
import oracles
import pytest
import torch
from loops import CLIPPING, Digits, Loop
from opacus.schedulers import ExponentialNoise
from pytest import approx, raises

import dpmerge
from dpmerge import InputError
from dpmerge_core.training.watching.run import WatchedRun

pytestmark = pytest.mark.filterwarnings(
    "ignore:Secure RNG", "ignore:Full backward hook", "ignore:dpmerge.plan"
)


def planned(sample_rate=0.25, steps=15):
    return dpmerge.plan(
        epsilon=(1, 3), sample_rate=sample_rate, steps=steps, learning_rate=0.5, checkpoints=3
    )


def per_step(plan, name):
    return [getattr(stage, name) for stage in plan.stages for _ in range(stage.steps)]


def epsilons(folder):
    models = dpmerge.load_portfolio(folder)
    result = dpmerge.account(models, dpmerge.Merge("lc", [1] * len(models.names))).to_json()
    assert result["evidence"] == "watched"
    return [model["certified"]["pld"] for model in result["models"]], result["certified"]["pld"]


def assert_as_planned(folder, plan):
    each, together = epsilons(folder)
    assert each == approx([stage.epsilon for stage in plan.stages], rel=1e-4)
    assert together == each[-1] <= 3


@pytest.mark.parametrize("physical", [None, 16])
@pytest.mark.parametrize("clipping", CLIPPING)
def test_each_checkpoint_has_its_planned_epsilon(tmp_path, clipping, physical):
    plan, loop = planned(), Loop(clipping, physical=physical, sigma=0.5).build()
    with (
        loop.split() as loader,
        dpmerge.watch(tmp_path, **loop.objects | {"data_loader": loader}, plan=plan) as run,
    ):
        for (x,) in run.batches():
            loop.step(x)
    assert run.finished and run.steps == len(loop.stds) == plan.steps
    assert_as_planned(tmp_path, plan)
    # The loop divides by the rate that it read before each step, so this tests both.
    sigmas = np.array(loop.stds) / np.max(loop.shifts, axis=1)
    wanted = np.array(per_step(plan, "noise_multiplier"))
    if "adaptive" in clipping:  # Its count takes a share of the noise.
        assert (sigmas > 0.97 * wanted).all()
    else:
        assert sigmas == approx(wanted, rel=0.03)


def test_it_sets_the_learning_rate_over_a_scheduler(tmp_path):
    def two_groups(parameters, lr):
        weight, bias = parameters
        return torch.optim.SGD([{"params": weight}, {"params": bias, "lr": lr / 10}], lr)

    plan, training, rates = planned(), Digits(optimizer=two_groups), []
    schedule = ExponentialNoise(training.optimizer, gamma=0.1)
    training.optimizer.original_optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append([group["lr"] for group in optimizer.param_groups])
    )
    with training.watch(tmp_path, plan=plan) as run:
        for batch in run.batches():
            schedule.step()
            training.optimizer.param_groups[0]["lr"] = 0
            training.step(*batch)
    assert np.array(rates) == approx(np.outer(per_step(plan, "learning_rate"), [1, 0.1]))
    assert_as_planned(tmp_path, plan)


def test_it_samples_at_the_plans_rate(tmp_path):
    plan, training = planned(0.21, steps=40), Digits()
    with training.watch(tmp_path, plan=plan) as run:
        for batch in run.batches():
            training.step(*batch)
    assert np.mean(training.sizes) == approx(0.21 * 400, abs=8)  # six standard errors
    assert_as_planned(tmp_path, plan)
    assert oracles.pld(*training.engine.accountant.history) == approx(3, rel=5e-3)
    assert training.loader.batch_sampler.sample_rate == 0.25


@pytest.mark.parametrize("moved", [False, True])
def test_it_resumes_where_the_plan_was_left(tmp_path, moved):
    plan, folder, taken = planned(), tmp_path / "a", []
    for most in (plan.ends[0], None, None):
        training = Digits()
        with training.watch(folder, plan=plan) as run:
            for batch in itertools.islice(run.batches(), most):
                training.step(*batch)
        taken.append(len(training.sizes))
        if moved and most:
            folder = folder.rename(tmp_path / "b")
    assert taken == [plan.ends[0], plan.steps - plan.ends[0], 0]
    assert_as_planned(tmp_path, plan)


def test_a_folder_of_another_plan(tmp_path):
    Digits().watched(tmp_path, plan=planned())
    with raises(InputError, match="did not follow this plan"):
        Digits().watched(tmp_path, plan=planned(steps=16))


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (Loop(sampling="shuffle"), "needs Poisson sampling"),
        (Loop(sampling="own_poisson"), "batch_size=61"),
        (Loop(sampling="poisson_twice"), "more chances"),
        (Loop(batches_a_step=2), "more chances"),
        (Loop("ghost", clip_gamma=0.5), "clip scheduler"),
        (Loop(epochs=4), "15 steps are done"),
    ],
)
def test_a_loop_that_would_cost_more_than_the_plan(tmp_path, loop, message):
    with raises(InputError, match=message):
        loop.watched(tmp_path, plan=planned())


def test_batches_needs_a_plan_a_block_and_steps(tmp_path):
    with raises(InputError, match="inside `with"):
        next(Digits().watch(tmp_path, plan=planned()).batches())
    with Digits().watch(tmp_path) as run, raises(InputError, match="needs plan"):
        next(run.batches())
    with Digits().watch(tmp_path, plan=planned()) as run, raises(InputError, match="took no step"):
        list(run.batches())


def test_the_example_of_batches_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training = Digits()
    names = {"dpmerge": dpmerge, "torch": torch, "model": training.module, **training.objects}
    names["loader"] = training.loader
    example = doctest.DocTestParser().get_doctest(WatchedRun.batches.__doc__, names, "", None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
