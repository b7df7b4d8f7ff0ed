"""Two classifiers that say the same, with their outputs in different orders."""

import json
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import account, arrays, portfolio, row, write_table
from safetensors.torch import save_file
from uploading import ROUTES

from dpmerge import InputError, Merge, export, load_portfolio

NAMES = ["neutral", "bad", "good"]
# Each row is of the class whose input is 1. The last two are labelled wrongly.
X, Y = torch.eye(3)[[0, 0, 0, 1, 1, 2, 2, 2, 0, 1]], np.array([0, 0, 0, 1, 1, 2, 2, 2, 1, 2])


def by_id(names):
    return {"id2label": dict(enumerate(names))}


def write(folder, orders=([0, 1, 2], [2, 0, 1]), config=by_id, **cells):
    for scale, (name, order) in enumerate(zip("ab", orders, strict=True), 1):
        (folder / name).mkdir(parents=True)
        save_file({"weight": scale * torch.eye(3)[order]}, folder / name / "model.safetensors")
        (folder / name / "config.json").write_text(json.dumps(config([NAMES[i] for i in order])))
    write_table(folder / "runs.csv", [row(name, file=name, **cells) for name in "ab"])
    return folder


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "config", [by_id, lambda names: {"label2id": {n: names.index(n) for n in sorted(names)}}]
)
def test_each_scores_by_its_own_order_and_they_are_not_averaged(tmp_path, route, config):
    models = route(write(tmp_path / "runs", config=config))
    data = arrays(tmp_path, X, np.array(NAMES)[Y])
    results = [account(models, "rs", weights, validation=data) for weights in ([1, 0], [0, 1])]
    assert [result.accuracy for result in results] == pytest.approx([0.8, 0.8])
    assert results[0].to_json()["by_class"] == results[1].to_json()["by_class"]
    with pytest.raises(InputError, match="id2label"):
        export(models, Merge("lc", [1, 1]), tmp_path / "out", report=False)


def test_one_order_averages(tmp_path):
    models = load_portfolio(write(tmp_path, [[2, 0, 1]] * 2))
    data = arrays(tmp_path, X, np.array(NAMES)[Y])
    assert account(models, validation=data).accuracy == pytest.approx(0.8)


def test_an_export_says_which_order_it_has(tmp_path):
    models = load_portfolio(write(tmp_path / "runs"))
    export(models, Merge("rs", [0, 1]), tmp_path / "out", report=False)
    public = tmp_path / "out/public"
    assert json.loads((public / "model.json").read_text()) == {"classes": ["good", *NAMES[:2]]}
    again = load_portfolio(public / "model.safetensors")
    data = arrays(tmp_path, X, np.array(NAMES)[Y])
    assert account(again, validation=data).accuracy == pytest.approx(0.8)


def test_numbered_labels_cannot_serve_two_orders(tmp_path):
    result = account(load_portfolio(write(tmp_path)), "rs", validation=arrays(tmp_path, X, Y))
    assert result.accuracy is None
    assert "Give the labels as names" in json.dumps(result.to_json())


def test_a_classes_column_does_not_hide_the_clash(tmp_path):
    with pytest.raises(InputError, match="id2label"):
        account(load_portfolio(write(tmp_path, classes=";".join(NAMES))))


def test_a_gap_in_the_numbers_is_named(tmp_path):
    with pytest.raises(InputError, match=r"a/config\.json: id2label must number"):
        load_portfolio(write(tmp_path, config=lambda _: {"id2label": {0: "x", 2: "y"}}))


@pytest.mark.parametrize(
    "write_one",
    [
        lambda w, names, file: torch.save({"model": w, **by_id(names)}, file),
        lambda w, names, file: torch.save({"model": w, "args": Namespace(**by_id(names))}, file),
        lambda w, names, file: torch.save(
            {"state_dict": w, "class_to_idx": {n: names.index(n) for n in NAMES}}, file
        ),
        lambda w, names, file: save_file(w, file, {"id2label": json.dumps(dict(enumerate(names)))}),
    ],
    ids=["top level", "arguments", "class_to_idx", "header"],
)
def test_an_order_inside_the_checkpoint_counts(tmp_path, write_one):
    for name, order in {"a": [0, 1, 2], "b": [2, 0, 1]}.items():
        write_one(
            {"weight": torch.eye(3)[order]}, [NAMES[i] for i in order], tmp_path / f"{name}.pt"
        )
    models = portfolio(tmp_path, row("a", file="a.pt"), row("b", file="b.pt"))
    data = arrays(tmp_path, X, np.array(NAMES)[Y])
    assert account(models, "rs", validation=data).accuracy == pytest.approx(0.8)
    with pytest.raises(InputError, match="id2label"):
        account(models)


def test_numbered_image_folders_leave_the_labels_as_indices(tmp_path):
    order = {name: at for at, name in enumerate(sorted(map(str, range(11))))}
    torch.save({"model": {"weight": torch.eye(11)}, "class_to_idx": order}, tmp_path / "a.pt")
    data = arrays(tmp_path, torch.eye(11), np.arange(11))
    assert account(portfolio(tmp_path, row("a", file="a.pt")), validation=data).accuracy == 1
