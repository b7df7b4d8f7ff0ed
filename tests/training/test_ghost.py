"""Under ghost clipping, a step is taken only if no row can move it by more than the norm."""

import pytest
import torch
from opacus import PrivacyEngine
from opacus.layers import DPLSTM, DPMultiheadAttention
from pytest import raises
from torch import nn
from torch.nn import functional as F
from torch.utils import data
from torch.utils.checkpoint import checkpoint

import dpmerge

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook")
CLIP = 0.1


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers or {"a": nn.Linear(8, 8)})

    def forward(self, x):
        return self.function(x, **self.layers)


class Decoder(nn.Module):
    """Opacus has no rule for it, so it takes the gradients from functorch."""

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return 30 * x @ self.weight


def tied_to_a_custom_layer():
    a = nn.Linear(8, 8)
    return Net(lambda x, a, b: b(a(x).tanh()), a=a, b=Decoder(a.weight))


def in_bfloat16(x, a):
    with torch.autocast("cpu"):  # which casts the weight once, inside the layer
        return (a(x / 100) + F.linear(x, a.weight)).float()


def plain(loss, out, model):
    return loss


def squares(model):
    return sum(p.square().sum() for p in model.parameters())


def linear():
    return Net(lambda x, a: a(x))


UNCLIPPED = {
    "a tied decoder": (lambda: Net(lambda x, a: a(x / 100) + x @ a.weight), plain, "outside"),
    "used before its layer": (lambda: Net(lambda x, a: a(x @ a.weight)), plain, "outside"),
    "forward": (lambda: Net(lambda x, a: a.forward(x) + a(x / 10)), plain, "layers.a.*outside"),
    "under autocast": (lambda: Net(in_bfloat16), plain, "outside"),
    "tied to a custom layer": (tied_to_a_custom_layer, plain, "several layers"),
    "a penalty": (linear, lambda loss, out, model: loss + 10 * squares(model), "weight_decay"),
    "a penalty by row": (linear, lambda loss, out, m: loss + squares(m).expand(2), "outside"),
    "an averaged loss": (linear, lambda loss, out, _: out.square().mean() + loss, "every row"),
}
CLIPPED = {
    "a scaled loss": (linear, lambda loss, out, model: 10 * loss / torch.tensor(2.0) + 1),
    "a term for each row": (linear, lambda loss, out, model: loss + out.square().sum(1)),
    "a custom layer, twice": (
        lambda: Net(lambda x, a: a(a(x).tanh()), a=Decoder(nn.Parameter(torch.randn(8, 8)))),
        plain,
    ),
    "a residual": (
        lambda: Net(lambda x, a, b: (h := a(x)) + b(h), a=nn.Linear(8, 8), b=nn.LayerNorm(8)),
        plain,
    ),
    "attention": (
        lambda: Net(
            lambda x, a: a(*[x.view(-1, 2, 4)] * 3)[0].mean(1),
            a=DPMultiheadAttention(4, 2, batch_first=True),
        ),
        plain,
    ),
    "an LSTM": (
        lambda: Net(lambda x, a: a(x.view(-1, 2, 4))[0][:, -1], a=DPLSTM(4, 4, batch_first=True)),
        plain,
    ),
}


class Ghost:
    def __init__(self, build, extra):
        torch.manual_seed(0)
        model, self.extra = build(), extra
        rows = data.TensorDataset(5 * torch.randn(8, 8), torch.randint(3, (8,)))
        self.model, self.optimizer, self.criterion, self.loader = PrivacyEngine().make_private(
            module=model, optimizer=torch.optim.SGD(model.parameters(), 1e-3),
            data_loader=data.DataLoader(rows, 2), criterion=nn.CrossEntropyLoss(),
            noise_multiplier=1.0, max_grad_norm=CLIP, grad_sample_mode="ghost",
            poisson_sampling=False,
        )  # fmt: skip

    def norm(self, x, y):
        """Of the clipped sum."""
        self.optimizer.zero_grad()
        out = self.model(x)
        self.extra(self.criterion(out, y), out, self.model).backward()
        return torch.cat([p.grad.flatten() for p in self.optimizer.params]).norm()

    def watched(self, folder, between=lambda x: None):
        objects = {"module": self.model, "optimizer": self.optimizer, "data_loader": self.loader}
        with dpmerge.watch(folder, engine=None, **objects) as self.run:
            for x, y in self.loader:
                assert self.norm(x, y) > 0
                self.optimizer.step()
                between(x)
        return self.run


@pytest.mark.parametrize(("build", "extra", "message"), UNCLIPPED.values(), ids=UNCLIPPED)
def test_a_gradient_that_is_not_clipped_stops_the_first_step(tmp_path, build, extra, message):
    ghost = Ghost(build, extra)
    with raises(dpmerge.InputError, match=message):
        ghost.watched(tmp_path)
    assert ghost.run.steps == 0


@pytest.mark.parametrize("case", ["a tied decoder", "forward", "a penalty"])
def test_such_a_gradient_passes_the_norm(case):
    ghost = Ghost(*UNCLIPPED[case][:2])
    assert max(ghost.norm(*batch) for batch in ghost.loader) > 2 * CLIP


@pytest.mark.parametrize(("build", "extra"), CLIPPED.values(), ids=CLIPPED)
def test_a_gradient_that_is_clipped_goes_on(tmp_path, build, extra):
    ghost = Ghost(build, extra)
    assert ghost.watched(tmp_path).steps == 4
    assert ghost.norm(*ghost.loader.dataset[:1]) < 1.001 * CLIP


def test_norms_that_are_left_from_an_earlier_batch(tmp_path):
    ghost = Ghost(lambda: Net(lambda x, a: a(x), a=nn.LayerNorm(8)), plain)
    with raises(dpmerge.InputError, match="no_grad"):
        ghost.watched(tmp_path, between=ghost.model)
    assert ghost.run.steps == 1


def test_reentrant_checkpointing_hides_the_graph(tmp_path):
    def hidden(x, a):
        return checkpoint(a, x.requires_grad_(), use_reentrant=True)

    with raises(dpmerge.InputError, match="use_reentrant"):
        Ghost(lambda: Net(hidden), plain).watched(tmp_path)
