"""Columns by name, and the networks that people bring with no code."""

import pandas as pd
import pytest
import torch
from helpers import account, arrays, assert_runs_as, codes, portfolio, row, save
from torch import nn

import dpmerge

X = torch.randn(400, 12, generator=torch.Generator().manual_seed(0))
NAMES = [f"x{at}" for at in range(12)]


def table(folder, order, **more):
    frame = pd.DataFrame(X.numpy(), columns=NAMES)[order].assign(**more, label=[0, 1] * 200)
    frame.to_csv(folder / "v.csv", index=False)
    return dpmerge.load_validation(folder / "v.csv")


@pytest.mark.parametrize("stated", ["x0..x11", "; ".join(NAMES).upper()])
def test_stated_names_put_the_columns_in_order(tmp_path, stated):
    module = save(tmp_path / "a.pt", lambda: nn.Linear(12, 2))
    models = portfolio(tmp_path, row("a", file="a.pt", input_names=stated))
    assert_runs_as(module, models, table(tmp_path, NAMES[::-1], age=1), X)
    with pytest.raises(dpmerge.InputError, match=r"(?i)v\.csv: it has no column 'x3'"):
        account(models, validation=table(tmp_path, NAMES[:3] + NAMES[4:]))


def test_numbered_columns_out_of_order_get_a_question_and_no_score(tmp_path):
    module, data = save(tmp_path / "a.pt", lambda: nn.Linear(12, 2)), table(tmp_path, sorted(NAMES))
    asked = account(portfolio(tmp_path, row("a", file="a.pt")), validation=data)
    assert asked.accuracy is None and "'x10' comes before 'x2'" in asked.accuracy_note
    answered = portfolio(tmp_path, row("a", file="a.pt", input_names="as given"))
    assert_runs_as(module, answered, data, X[:, [NAMES.index(name) for name in sorted(NAMES)]])


def test_a_numeric_id_is_no_input(tmp_path):
    module = save(tmp_path / "a.pt", lambda: nn.Linear(12, 2))
    data = table(tmp_path, NAMES, CustomerID=range(400))
    assert_runs_as(module, portfolio(tmp_path, row("a", file="a.pt")), data, X)


def teacher(folder, *middle):
    """A network, and data that it labelled."""
    module = save(
        folder / "a.pt", lambda: nn.Sequential(nn.Linear(12, 64), *middle, nn.Linear(64, 5))
    )
    return module, arrays(folder, X, module.eval()(X).argmax(1))


@pytest.mark.parametrize(
    "middle",
    [
        (nn.ReLU(), nn.Dropout()),
        (nn.LayerNorm(64), nn.ReLU(), nn.Dropout()),
        (nn.ReLU(), nn.LayerNorm(64)),
        (nn.GroupNorm(32, 64), nn.ReLU()),
    ],
)
def test_an_mlp_with_norms_or_dropout_needs_no_code(tmp_path, middle):
    module, data = teacher(tmp_path, *middle)
    assert_runs_as(module, portfolio(tmp_path, row("a", file="a.pt", activation="relu")), data, X)


def test_an_activation_is_offered_and_not_assumed(tmp_path):
    _, data = teacher(tmp_path, nn.Tanh())
    models = portfolio(tmp_path, row("a", file="a.pt"))
    result = account(models, validation=data)
    assert result.accuracy is None and "tanh scores best" in result.accuracy_note


def test_solve_says_why_nothing_has_a_score(tmp_path, cli):
    teacher(tmp_path, nn.Tanh())
    portfolio(tmp_path, row("a", file="a.pt"))
    _, out, error = cli("solve", tmp_path, "--epsilon", 5)
    said = " ".join((out + error).split())
    assert "set the activation column to tanh" in said and "Add validation data" not in said


NETS = """
from torch import nn
class Net(nn.Module):
    def __init__(self, inputs, hidden=(1,)):
        super().__init__()
        self.a, self.b = nn.Linear(inputs, hidden[0]), nn.Linear(hidden[0], 1)
    def forward(self, x):
        return self.b(self.a(x).sin()).sigmoid()
"""


def test_a_class_takes_arguments_and_may_end_in_a_sigmoid(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    exec(NETS, names := {})
    module = save(tmp_path / "a.pt", lambda: names["Net"](12, [7]))
    portfolio(tmp_path, row("a", file="a.pt"))
    models = dpmerge.load_portfolio(tmp_path, model=f"{tmp_path}/nets.py:Net(12, hidden=[7])")
    result = account(models, validation=arrays(tmp_path, X))
    assert result.probabilities[:, 1] == pytest.approx(module(X).detach()[:, 0], abs=1e-5)
    with pytest.raises(dpmerge.InputError, match="plain values"):
        dpmerge.load_portfolio(tmp_path, model=f"{tmp_path}/nets.py:Net(print(1))")


def test_a_json_that_was_not_read_is_mentioned(tmp_path):
    save(tmp_path / "a.pt")
    (tmp_path / "a_info.json").write_text('{"steps": 9000}')
    assert "unused_json" in codes(account(portfolio(tmp_path, row("a", file="a.pt"))))


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_is_read_without_torchs_loader(tmp_path, monkeypatch):
    module, data = teacher(tmp_path, nn.LayerNorm(64), nn.ReLU())
    torch.export.save(torch.export.export(module, (X,)), tmp_path / "model.pt2")
    for loader in ("torch.export.load", "torch.load", "pickle.load", "pickle.loads"):
        monkeypatch.setattr(loader, lambda *args, **_: pytest.fail("it unpickled"))
    models = portfolio(tmp_path, row("a", file="model.pt2", activation="relu"))
    assert_runs_as(module, models, data, X)
