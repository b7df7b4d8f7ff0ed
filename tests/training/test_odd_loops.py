"""Loops that choose, keep or drop their batches."""

import itertools

import numpy as np
import oracles
import pytest
from loops import Digits, Loop, epsilon_of
from pytest import approx, raises
from torch.nn import functional as F

import dpmerge
from dpmerge import InputError
from dpmerge_core.training.watching import entropy

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


def sampling(monkeypatch, *sizes):
    batches = (list(range(size)) for size in itertools.cycle(sizes))
    monkeypatch.setattr(entropy, "poisson_sample", lambda size, rate: next(batches))


def second_pass(loader):
    next(iter(loader))
    return next(iter(loader))


def second_batch(loader):
    return next(itertools.islice(loader, 1, None))


@pytest.mark.parametrize(
    ("choose", "poisson", "message"),
    [
        (second_pass, True, "began data_loader again"),
        (second_pass, False, "began data_loader again"),
        (second_batch, True, "passed over a Poisson batch"),
    ],
)
def test_drawing_until_a_batch_suits(tmp_path, monkeypatch, choose, poisson, message):
    sampling(monkeypatch, 90, 110)
    training = Digits(poisson_sampling=poisson)
    with training.watch(tmp_path) as run:
        training.step(*choose(training.loader))  # which could be a look, or a resume
        with raises(InputError, match=message):
            training.step(*choose(training.loader))
    assert run.steps == 1


@pytest.mark.parametrize("poisson", [True, False])
def test_epochs_that_are_left_early_or_evaluated(tmp_path, poisson):
    training = Digits(poisson_sampling=poisson)
    with training.watch(tmp_path) as run:
        for _ in range(3):
            for number, batch in enumerate(training.loader):
                if number == 2:
                    break
                training.step(*batch)
            list(training.loader)
    assert run.steps == 6


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("change", [lambda x: x, lambda x: 2 * x - 1])
def test_one_batch_in_place_of_each_fresh_one(tmp_path, change, shuffle):
    training = Digits(poisson_sampling=False, loading={"shuffle": shuffle})

    def train():
        with training.watch(tmp_path):
            x, y = next(iter(training.loader))
            for _ in training.loader:
                training.step(change(x), y)

    with raises(InputError, match="same rows"):
        train()
    assert len(training.sizes) <= 3 and not list(tmp_path.glob("*.safetensors"))


def accumulating(folder, batches, clear):
    training = Digits(20 * batches, 20, poisson_sampling=False)
    with training.watch(folder) as run:
        for _ in range(3):
            clear(training)
            for number, (x, y) in enumerate(training.loader, 1):
                F.cross_entropy(training.module(x), y).backward()
                if number % 4 == 0:
                    training.optimizer.step()
                    training.optimizer.zero_grad()
    return epsilon_of(run.checkpoint)


@pytest.mark.parametrize("batches", [9, 10, 11])
@pytest.mark.parametrize("owner", ["optimizer", "module"])
def test_a_remainder_that_is_cleared_costs_nothing(tmp_path, batches, owner):
    found = accumulating(tmp_path, batches, lambda training: getattr(training, owner).zero_grad())
    assert found == approx(oracles.gaussian(3**0.5 / 2), rel=1e-4)


def test_a_remainder_that_is_carried_over_is_paid(tmp_path):
    loop = Loop(sampling="shuffle", epochs=3, batches_a_step=3, accumulate_by="backward")
    loop.watched(tmp_path)
    assert np.max(loop.shifts) == approx(3, rel=1e-3)  # twice the norm
    assert epsilon_of(tmp_path) >= loop.least_epsilon()


@pytest.mark.parametrize(("sizes", "steps"), [((5, 0, 6, 7), 1), ((5, 6, 7, 0), 3)])
def test_passing_over_an_empty_batch_loses_no_step(tmp_path, monkeypatch, sizes, steps):
    sampling(monkeypatch, *sizes)
    training = Digits()

    def train():
        with training.watch(tmp_path / "a"):
            for x, y in itertools.chain.from_iterable([training.loader] * 2):
                if len(x):
                    training.step(x, y)

    with raises(InputError, match="passed over an empty batch"):
        train()
    assert dpmerge.load_portfolio(tmp_path).names == (f"a-{steps:06}",)
    assert Digits().watched(tmp_path / "a").steps == steps + 4


def test_it_warns_at_the_start_if_empty_batches_are_likely(tmp_path, caplog):
    with Digits().watch(tmp_path / "a"):
        assert not caplog.text
    with Digits(batch_size=4).watch(tmp_path / "b"):
        assert f"one batch in {0.99**-400:.0f} will be empty" in caplog.text
