"""DP-SGD at a constant rate: through Opacus for any network, and in closed form for one layer."""

import secrets
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from splits import Rows
from torch import nn
from torch.nn import functional as F

CLIP = 1.0
Weights = dict[str, torch.Tensor]
Checkpoints = dict[int, Weights]  # by the number of steps taken


@dataclass(frozen=True)
class Recipe:
    sigma: float
    sample_rate: float
    steps: int
    learning_rate: float


def train(
    model: nn.Module, rows: Rows, recipe: Recipe, generator: torch.Generator | None = None
) -> Checkpoints:
    """Trains in place, and keeps a checkpoint at each tenth of the run."""
    # A fixed seed would let anyone subtract the noise, and the portfolio's ε would be false.
    generator = generator or torch.Generator().manual_seed(secrets.randbits(63))
    stepper = _linear_steps if isinstance(model, nn.Linear) else _opacus_steps
    stops = {recipe.steps * tenth // 10 for tenth in range(1, 11)}
    return {
        step: {key: value.clone() for key, value in model.state_dict().items()}
        for step, _ in enumerate(stepper(model, rows, recipe, generator), 1)
        if step in stops
    }


def _batches(
    size: int, recipe: Recipe, generator: torch.Generator
) -> Iterator[torch.Tensor | slice]:
    for _ in range(recipe.steps):
        if recipe.sample_rate == 1:
            yield slice(None)
        else:
            yield (torch.rand(size, generator=generator) < recipe.sample_rate).nonzero()[:, 0]


def _opacus_steps(
    model: nn.Module, rows: Rows, recipe: Recipe, generator: torch.Generator
) -> Iterator[None]:
    private = GradSampleModule(model)
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), lr=recipe.learning_rate),
        noise_multiplier=recipe.sigma,
        max_grad_norm=CLIP,
        expected_batch_size=recipe.sample_rate * len(rows.y),
        generator=generator,
    )
    for batch in _batches(len(rows.y), recipe, generator):
        optimizer.zero_grad()
        with warnings.catch_warnings():
            # torch remarks that the first layer's input needs no gradient.
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            F.cross_entropy(private(rows.x[batch]), rows.y[batch]).backward()
        optimizer.step()
        yield


@torch.no_grad()
def _linear_steps(
    model: nn.Linear, rows: Rows, recipe: Recipe, generator: torch.Generator
) -> Iterator[None]:
    # A row's gradient is the outer product of its error and (x, 1), so their norms multiply.
    lengths = (rows.x.norm(dim=1).square() + 1).sqrt()
    targets = F.one_hot(rows.y, model.out_features).float()
    rate = recipe.learning_rate / (recipe.sample_rate * len(rows.y))
    for batch in _batches(len(rows.y), recipe, generator):
        x = rows.x[batch]
        error = model(x).softmax(1) - targets[batch]
        # Arithmetic on subnormal floats, which confident rows produce, is many times slower.
        error[error.abs() < 1e-20] = 0
        error *= (CLIP / (error.norm(dim=1) * lengths[batch])).clamp(max=1)[:, None]
        for tensor, total in ((model.weight, error.T @ x), (model.bias, error.sum(0))):
            noise = torch.normal(0, recipe.sigma * CLIP, total.shape, generator=generator)
            tensor -= rate * (total + noise)
        yield
