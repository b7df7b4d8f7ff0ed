import numpy as np
import pytest
import torch
from helpers import account, accuracy, digits, portfolio, row, save, train, write_validation
from pytest import approx
from safetensors.torch import save_file
from torch import nn

from dpmerge import InputError, load_portfolio, load_validation


@pytest.fixture(scope="module")
def data(trio):
    return load_validation(trio / "validation.csv")


def test_lc_is_measured_on_the_average_and_rs_is_the_expectation(trio, data):
    models, weights = load_portfolio(trio), [0.5, 0.3, 0.2]
    states = [torch.load(m.file)["module_state_dict"] for m in models.models]

    def scored(shares):
        module = nn.Linear(64, 10)
        module.load_state_dict(
            {
                k: sum(w * s[f"_module.{k}"] for w, s in zip(shares, states, strict=True))
                for k in ("weight", "bias")
            }
        )
        return accuracy(module)

    expected = sum(w * scored(one_hot) for w, one_hot in zip(weights, np.eye(3), strict=True))
    assert account(models, "rs", weights, validation=data).accuracy == approx(expected)
    assert account(models, "lc", weights, validation=data).accuracy == approx(scored(weights))
    assert scored(weights) != approx(expected, abs=0.005)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(16, 10), nn.Linear(64, 16, bias=False)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def test_an_mlp_runs_in_the_order_of_its_widths_and_asks_for_its_activation(tmp_path, data):
    module = train(tmp_path / "a.pt", module=HeadFirst)
    unknown = account(portfolio(tmp_path, {"file": "a.pt"}), validation=data)
    assert unknown.certified.finite
    assert unknown.accuracy is None
    assert "activation" in unknown.accuracy_note
    odd = account(portfolio(tmp_path, {"file": "a.pt", "activation": "mish"}), validation=data)
    assert odd.certified.finite and "cannot run the activation 'mish'" in odd.accuracy_note
    known = account(portfolio(tmp_path, {"file": "a.pt", "activation": "Tanh"}), validation=data)
    assert known.accuracy == approx(accuracy(module))


def test_layers_of_equal_width_run_in_the_order_of_their_numbers(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(
        *(m for _ in range(7) for m in (nn.Linear(8, 8, bias=False), nn.ReLU()))
    )[:-1]
    save_file(module.state_dict(), tmp_path / "a.safetensors")
    x = torch.randn(200, 8)
    np.savez(tmp_path / "v.npz", x=x.numpy(), y=module(x).argmax(1).numpy())
    models = portfolio(tmp_path, row("a", file="a.safetensors", activation="relu"))
    assert account(models, validation=load_validation(tmp_path / "v.npz")).accuracy == 1


def test_one_logit_and_text_labels(tmp_path):
    torch.save({"weight": torch.tensor([[1.0, 0.0]])}, tmp_path / "a.pt")
    (tmp_path / "v.csv").write_text("id,a,b,label\n1,2,0,yes\n2,-1,0,no\n3,-3,0,no\n4,1,0,no\n")
    data = load_validation(tmp_path / "v.csv")
    assert account(portfolio(tmp_path, row("a", file="a.pt")), validation=data).accuracy == 0.75
    assert (
        account(
            portfolio(tmp_path, row("a", file="a.pt", classes="yes;no")), validation=data
        ).accuracy
        == 0.25
    )


def test_rs_works_from_the_tables_accuracies_and_lc_never_interpolates(tmp_path):
    models = portfolio(tmp_path, row("a", accuracy="80%"), row("b", accuracy=0.9))
    assert account(models, "rs").accuracy == approx(0.85)
    assert account(models, "lc").accuracy is None


def test_different_shapes_stop_lc_but_not_rs(tmp_path):
    save(tmp_path / "a.pt")
    save(tmp_path / "b.pt", lambda: nn.Linear(64, 3))
    models = portfolio(tmp_path, row("a", file="a.pt"), row("b", file="b.pt"))
    with pytest.raises(InputError, match=r"a\.pt.*b\.pt.*shapes of 'weight' differ.*RS"):
        account(models, "lc")
    assert account(models, "rs").certified.finite


def test_validation_data_of_the_wrong_width_is_named(tmp_path, trio):
    x, y = digits()[2:]
    narrow = load_validation(write_validation(tmp_path / "narrow.csv", x[:, :60], y))
    with pytest.raises(
        InputError, match=r"narrow\.csv: it has 60 inputs a row, but strict\.pt takes 64"
    ):
        account(load_portfolio(trio), validation=narrow)
