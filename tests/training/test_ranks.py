"""Two processes on gloo, with the planted records of `loops`."""

import json
import warnings
from dataclasses import replace
from datetime import timedelta

import numpy as np
import oracles
import pytest
import torch
from loops import Loop, epsilon_of
from pytest import approx
from torch import distributed

import dpmerge
from dpmerge_core.training.watching import entropy

pytestmark = pytest.mark.slow
HONEST = {
    "torch": Loop(ddp="torch"),
    "opacus": Loop(ddp="opacus"),
    "ghost": Loop("ghost", ddp="torch"),
    "adaptive ghost": Loop("adaptive_ghost", ddp="torch"),
    "per layer": Loop("per_layer", ddp="opacus"),
    "split": Loop(ddp="opacus", physical=8),
}
MISCOUNTED = {
    "padding": Loop(sampling="padded", ddp="opacus"),
    "every rank reads all, shuffled": Loop(sampling="shuffle", ddp="opacus"),
    "every rank reads all, Poisson": Loop(sampling="own_poisson", ddp="opacus"),
    "skipped steps": Loop(ddp="opacus", batches_a_step=2),
}


def _rank(rank, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    seeds = np.random.SeedSequence(rank)
    entropy.fresh_generator = lambda: np.random.default_rng(*seeds.spawn(1))
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(minutes=2), world_size=2, rank=rank
    )
    found = {}
    for name, loop in (HONEST | MISCOUNTED).items():
        found[name] = loop.watched(folder / name).least_epsilon()
    resumed = replace(HONEST["torch"]).build()
    with dpmerge.watch(folder / "resumed", **resumed.objects):
        resumed.train()
    resumed.watched(folder / "resumed")
    found["resumed"] = [resumed.run.steps, resumed.weights().sum().item()]
    try:
        Loop(ddp=None).watched(folder / "no DDP")
    except dpmerge.InputError as error:
        found["no DDP"] = str(error)
    faulty = Loop(ddp="opacus").build()
    try:
        with dpmerge.watch(folder / "fault", **faulty.objects):
            for (x,) in faulty.loader:
                faulty.step(x[1:] if rank else x)
    except dpmerge.InputError as error:
        found["fault"] = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(_rank, (folder,), nprocs=2)
    return folder, *(json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_loop_costs_what_it_says(trained, name):
    folder, first, _ = trained
    assert first[name] < epsilon_of(folder / name) == approx(oracles.pld((2, 0.25, 8)), rel=2e-3)


@pytest.mark.parametrize("name", MISCOUNTED)
def test_the_other_rank_counts(trained, name):
    folder, first, _ = trained
    assert oracles.pld((2, 0.25, 8)) < first[name] <= epsilon_of(folder / name) < 2.5 * first[name]


def test_both_ranks_resume(trained):
    _, first, second = trained
    assert first["resumed"] == second["resumed"] and first["resumed"][0] == 16


@pytest.mark.parametrize(("name", "message"), [("fault", "fresh batches"), ("no DDP", "Wrap the")])
def test_both_ranks_stop(trained, name, message):
    assert all(message in found[name] for found in trained[1:])
