"""`record` on loops whose accountant logs too little, against the shifts and noise they had."""

import json

import oracles
import pytest
import torch
from loops import CLIPPING, POISSON, Digits, Loop, epsilon_of, header
from pytest import approx
from torch.utils import data

import dpmerge

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


@pytest.fixture(autouse=True)
def no_earlier_runs(monkeypatch):
    monkeypatch.setattr("dpmerge_core.training.record._seeds_used", set())


def recorded(loop, folder, each_epoch=False, **metadata):
    def save(epoch):
        if each_epoch or epoch + 1 == loop.epochs:
            loop.path = dpmerge.record(folder / f"a{epoch}", **loop.objects, **metadata)

    return loop.build().train(save)


TOO_LOW = {
    "a clip schedule, ghost": Loop("ghost", clip_gamma=0.4),
    "a clip schedule, ghost, unwrapped": Loop("ghost", clip_gamma=0.4, wrap_model=False),
    "a clip schedule, per layer": Loop("per_layer", clip_gamma=0.4),
    "one's own Poisson sampler": Loop(sampling="own_poisson"),
    "the same, accumulated": Loop(
        sampling="own_poisson", batches_a_step=2, accumulate_by="backward"
    ),
    "four passes an epoch": Loop(sampling="four_passes"),
    "repeated indices": Loop(sampling="listed_twice"),
    "a repeated dataset": Loop(sampling="poisson_twice"),
    "a noise schedule, adaptive ghost": Loop("adaptive_ghost", epochs=4, noise_gamma=2.0),
}


@pytest.mark.parametrize("each_epoch", [False, True])
@pytest.mark.parametrize("loop", TOO_LOW.values(), ids=TOO_LOW)
def test_what_it_can_see_raises_epsilon(tmp_path, loop, each_epoch):
    with pytest.warns(UserWarning, match="costs more than the accountant's log"):
        least = recorded(loop, tmp_path, each_epoch).least_epsilon()
    log = loop.engine.accountant.history
    logged = oracles.pld(*log) if loop.sampling in POISSON else oracles.gaussian(2**0.5 / 2)
    assert logged < least <= epsilon_of(tmp_path) < 2.5 * least


@pytest.mark.parametrize("sampling", ["poisson", "shuffle"])
def test_skipped_steps_that_are_stated(tmp_path, sampling):
    loop = Loop(sampling=sampling, batches_a_step=4)
    with pytest.warns(UserWarning, match="used more often"):
        recorded(loop, tmp_path, True, gradient_accumulation_steps=4)
    assert loop.least_epsilon() <= epsilon_of(tmp_path) < 2.5 * loop.least_epsilon()


@pytest.mark.filterwarnings("ignore:dpmerge.record. the history costs")
def test_skipped_steps_show_from_the_second_checkpoint(tmp_path):
    with pytest.warns(UserWarning, match="joins 4 batches.*delete them"):
        loop = recorded(Loop(batches_a_step=4), tmp_path, each_epoch=True)
    assert loop.least_epsilon() <= epsilon_of(loop.path)
    with pytest.raises(dpmerge.InputError, match="a0"):
        dpmerge.load_portfolio(tmp_path)


@pytest.mark.parametrize("clipping", CLIPPING)
def test_an_honest_log_is_kept(tmp_path, clipping):
    loop = recorded(Loop(clipping, sigma=1.0, physical=40), tmp_path, each_epoch=True)
    assert json.loads(header(loop.path)["history"]) == [[1, 0.25, 8]]


def test_steps_under_an_earlier_loader_are_kept(tmp_path):
    training = Digits()
    training.engine.accountant.history = [(3.0, 0.5, 7), (3.0, 0.01, 9)]
    path = dpmerge.record(tmp_path / "a", **training.epochs(1).objects)
    assert json.loads(header(path)["history"]) == [[3, 0.5, 7], [3, 0.01, 9], [2, 0.25, 4]]


def test_a_log_that_makes_no_sense_loses_no_training(tmp_path):
    training = Digits()
    training.engine.accountant.history = [(3.0, 1.5, 7)]
    with pytest.warns(UserWarning, match="history.*The weights are saved"):
        assert dpmerge.record(tmp_path / "a", **training.objects).is_file()


ROWS = range(400)


@pytest.mark.parametrize(
    ("sampler", "mu_squared"),
    [
        (data.RandomSampler(ROWS, num_samples=1600), 4),
        # A batch of 100 can hold the end of one permutation of 350, and the start of the next.
        (data.RandomSampler(range(350), num_samples=1400), 8),
        (data.SubsetRandomSampler([*ROWS, 7]), 4),
        (data.DistributedSampler(ROWS, num_replicas=3, rank=0), 4),
    ],
)
def test_samplers_that_repeat_a_record(tmp_path, sampler, mu_squared):
    training = Digits(poisson_sampling=False, loading={"sampler": sampler, "shuffle": False})
    with pytest.warns(UserWarning, match="used more often"):
        path = dpmerge.record(tmp_path / "a", **training.epochs(1).objects)
    assert epsilon_of(path) == approx(oracles.gaussian(mu_squared**0.5 / 2), rel=1e-4)


def test_sampling_with_replacement_is_refused(tmp_path):
    with pytest.warns(UserWarning, match="RandomSampler"):
        recorded(Loop(sampling="replacement"), tmp_path)
    with pytest.raises(dpmerge.InputError, match="RandomSampler"):
        dpmerge.load_portfolio(tmp_path)


def test_the_seed_of_a_new_generator_is_no_secret(tmp_path):
    training = Digits(noise_generator=torch.Generator())
    torch.manual_seed(571_093_846_220_719)
    path = dpmerge.record(tmp_path / "a", **training.epochs(1).objects)
    result = dpmerge.account(dpmerge.load_portfolio(path), dpmerge.Merge("lc", [1]))
    assert "guessable_seed" in [warning.code for warning in result.warnings]
