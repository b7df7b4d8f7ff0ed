"""A model that carries a watched run's steps pays for them, or the run is stopped."""

import shutil

import oracles
import pytest
import torch
from helpers import digits
from loops import Digits, epsilon_of, header
from opacus import PrivacyEngine
from pytest import approx, raises
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils import data

import dpmerge
from dpmerge import InputError
from dpmerge_core.training.watching import parents

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")


class Tuning(Digits):
    """Of a network with a body and a head, at σ 2 and four batches an epoch."""

    def __init__(self, *changes, start=None, engine=None):
        torch.manual_seed(42)
        model = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
        if start:
            model.load_state_dict(load_file(start))
        for change in changes:
            model = change(model)
        self.model, self.engine, self.sizes = model, engine or PrivacyEngine(), []
        trained = [p for p in model.parameters() if p.requires_grad]
        x, y = (part[:400] for part in digits()[:2])
        self.module, self.optimizer, self.loader = self.engine.make_private(
            module=model, optimizer=torch.optim.SGD(trained, 0.1),
            data_loader=data.DataLoader(data.TensorDataset(x.to(trained[0].dtype), y), 100),
            noise_multiplier=2.0, max_grad_norm=1.0,
        )  # fmt: skip


def new_head(model):
    model[2] = nn.Linear(16, 10)
    return model


def frozen_body(model):
    model[0].requires_grad_(False)
    return model


def renamed(model):
    return nn.Sequential(model.requires_grad_(False), nn.Linear(10, 10))


CHANGES = {
    "a new head": new_head,
    "frozen under other names": renamed,
    "float64": lambda model: model.double(),
    "through float16": lambda model: model.half().float(),
    "through bfloat16": lambda model: model.bfloat16().float(),
}


@pytest.fixture
def first(tmp_path):
    return Tuning().watched(tmp_path / "a", epochs=2, dataset="digits").checkpoint


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_keeps_its_parent(tmp_path, first, change):
    run = Tuning(change, start=first).watched(tmp_path / "b")
    assert header(run.checkpoint)["parent"] == "a-000008"
    assert epsilon_of(tmp_path) == approx(oracles.pld((2, 0.25, 12)), rel=2e-3)
    with raises(InputError, match="open the folder above"):
        epsilon_of(tmp_path / "b")


def test_another_run_of_the_parents_name_does_not_stand_in_for_it(tmp_path, first):
    Tuning(start=first).watched(tmp_path / "runs" / "b")
    other = Tuning().watched(tmp_path / "runs" / "a", epochs=2).checkpoint
    assert other.name == first.name
    with raises(InputError, match="not the one that it was trained from"):
        dpmerge.load_portfolio(tmp_path / "runs")
    shutil.copy(first, tmp_path / "runs" / "renamed.safetensors")
    models = dpmerge.load_portfolio(tmp_path / "runs")
    child = next(model for model in models.models if model.name == "b-000004")
    assert child.ancestors == ("renamed",)


def test_an_export_is_asked_for_and_then_known_by_its_hash(tmp_path, first):
    def export(weights):
        shutil.rmtree(out, ignore_errors=True)
        models = dpmerge.load_portfolio(first.parent)
        dpmerge.export(models, dpmerge.Merge("lc", weights), out, report=False)

    out = tmp_path / "release"
    export([1, 1])
    parents.check_exports([out / "public"], {"weight": torch.rand(3, 3)})  # Another model passes.
    with raises(InputError, match="weights of the export"):
        Tuning(start=out / "public/model.safetensors").watched(tmp_path / "b")
    Tuning(start=out / "public/model.safetensors").watched(tmp_path / "b", parent=str(out))
    assert epsilon_of(tmp_path / "b") == approx(oracles.pld((2, 0.25, 12)), rel=2e-3)
    export([1, 0])
    with raises(InputError, match="not the one that it was trained from"):
        epsilon_of(tmp_path / "b")


def test_the_parent_is_the_last_of_a_line(tmp_path, first):
    second = Tuning(frozen_body, start=first).watched(tmp_path / "b").checkpoint
    third = Tuning(renamed, start=second).watched(tmp_path / "c").checkpoint
    assert header(third)["parent"] == "b-000004"


def test_a_shared_public_base_is_no_parent(tmp_path):
    runs = [Tuning(frozen_body).watched(tmp_path / name) for name in "ab"]
    assert "parent" not in header(runs[1].checkpoint)


def test_the_body_of_one_run_under_the_head_of_another(tmp_path, first):
    other = Tuning()
    other.watched(tmp_path / "b")
    both = Tuning(start=first)
    both.model[2].load_state_dict(other.model[2].state_dict())
    with raises(InputError, match="one parent"):
        both.watched(tmp_path / "c")
    models = dpmerge.load_portfolio(tmp_path)
    dpmerge.export(models, dpmerge.Merge("lc", [0, 1, 1]), tmp_path / "out", report=False)
    assert header(both.watched(tmp_path / "c", parent="out").checkpoint)["parent"] == "out"


@pytest.mark.parametrize("changes", [(), (new_head,)])
def test_another_datasets_name_is_a_question(tmp_path, first, changes):
    training = Tuning(*changes, start=first)
    with raises(InputError, match="If anyone is in both"):
        training.watched(tmp_path / "b", dataset="digits v2")
    run = training.watched(tmp_path / "b", dataset="letters", accounted_for="pretraining")
    assert epsilon_of(run.checkpoint) == approx(oracles.pld((2, 0.25, 4)), rel=2e-3)


@pytest.mark.parametrize("parent", ["a-000004", "public base"])
def test_a_stated_parent_with_fewer_steps(tmp_path, first, parent):
    with raises(InputError, match="does not include their steps"):
        Tuning(new_head, start=first).watched(tmp_path / "b", parent=parent)


def test_a_parent_does_not_excuse_later_steps(tmp_path):
    training = Tuning()
    parent = training.watched(tmp_path / "a").checkpoint.stem
    training.epochs(2)
    with raises(InputError, match="holds none of the weights"):
        training.watched(tmp_path / "b", parent=parent)
    for options in ({"parent": parent, "post_processing": True}, {"parent": "a row"}):
        with raises(InputError, match="not watched"):
            training.watched(tmp_path / "b", **options)


def test_steps_that_were_recorded_are_a_parent(tmp_path):
    training = Tuning()
    torch.seed()
    training.epochs(2)
    dpmerge.record(tmp_path / "a" / "a", **training.objects)
    assert parents.identity({"run_id": "r", "history": "[[1, 2, 3]]"}) == "r:unknown"
    training.watched(tmp_path / "b", parent="a")
    assert epsilon_of(tmp_path) == approx(oracles.pld((2, 0.25, 12)), rel=2e-3)


@pytest.mark.filterwarnings("ignore:PrivacyEngine detected new dataset")
def test_one_engine_may_train_on_under_a_new_head(tmp_path):
    training = Tuning()
    start = training.watched(tmp_path / "a").checkpoint
    run = Tuning(new_head, start=start, engine=training.engine).watched(tmp_path / "b")
    assert header(run.checkpoint)["parent"] == "a-000004"


def test_a_watched_header_on_later_weights(tmp_path, first):
    later = Tuning(start=first).epochs(1).model.state_dict()
    save_file(later, first, header(first))
    for use in (dpmerge.load_portfolio, Tuning().watched):
        with raises(InputError, match="for other weights"):
            use(tmp_path / "a")
