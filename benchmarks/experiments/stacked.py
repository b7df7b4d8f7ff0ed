"""Many DP-SGD runs of one dense network at once, each with its own noise and rate at each step."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from dpsgd import CLIP
from splits import Rows
from torch import Tensor
from torch.nn import functional as F

# A layer is (runs, outputs, inputs + 1), with its bias last. There is a ReLU between layers.
Layers = list[Tensor]


def start(widths: Sequence[int], seed: int) -> Layers:
    """One run's starting weights, drawn as nn.Linear draws them."""
    generator = torch.Generator().manual_seed(seed)
    return [
        (2 * torch.rand(1, after, before + 1, generator=generator) - 1) / before**0.5
        for before, after in pairwise(widths)
    ]


def _forward(layers: Layers, x: Tensor) -> list[Tensor]:
    """Each layer's output as (runs, outputs, rows)."""
    first = layers[0].flatten(0, 1)
    outputs = [torch.addmm(first[:, -1:], first[:, :-1], x.T).unflatten(0, layers[0].shape[:2])]
    for layer in layers[1:]:
        outputs.append(torch.baddbmm(layer[..., -1:], layer[..., :-1], outputs[-1].relu_()))
    return outputs


def accuracy(layers: Layers, rows: Rows) -> Tensor:
    right = sum(
        (_forward(layers, x)[-1].max(1).indices == y).sum(1)
        for x, y in zip(rows.x.split(1000), rows.y.split(1000), strict=True)
    )
    return right / len(rows.y)


def _clipped_sums(layers: Layers, x: Tensor, y: Tensor, x_squares: Tensor) -> Layers:
    *hidden, logits = _forward(layers, x)
    errors = [logits.softmax(1) - F.one_hot(y, logits.shape[1]).T]
    # Arithmetic on subnormal floats, which confident rows produce, is many times slower.
    errors[0] = F.hardshrink(errors[0], 1e-15)
    for layer, active in zip(layers[:0:-1], hidden[::-1], strict=True):
        errors.insert(0, (layer[..., :-1].mT @ errors[0]).mul_(active.sign()))
    # A row's gradient in a layer is the outer product of its error and (input, 1).
    inputs = [x.T, *hidden]
    lengths = [x_squares, *(given.square().sum(1) for given in hidden)]
    squares = sum(
        error.square().sum(1) * (length + 1) for error, length in zip(errors, lengths, strict=True)
    )
    scale = (CLIP / squares.sqrt()).clamp(max=1)[:, None]
    return [
        torch.cat([error.mul_(scale) @ given.mT, error.sum(2, keepdim=True)], 2)
        for error, given in zip(errors, inputs, strict=True)
    ]


def train(
    first: Layers, rows: Rows, sample_rate: float, sigmas: Tensor, rates: Tensor,
    stops: Sequence[int], seed: int, adam: bool = False,
) -> Layers:  # fmt: skip
    """`sigmas` and `rates` are (runs, steps). Each layer comes back as (runs, stops, …).

    The runs share their batches and their standard normal draws, which makes comparisons between
    them less noisy. For the same reason, these models must never be released.
    """
    generator = torch.Generator().manual_seed(seed)
    layers = [layer.repeat(len(sigmas), 1, 1) for layer in first]
    # Adam at rate 1 writes each step's direction here, so that each run can have its own rate.
    moves = [torch.zeros_like(layer) for layer in layers]
    optimizer = torch.optim.Adam(moves, lr=1) if adam else torch.optim.SGD(moves, lr=1)
    saved, squares = [], rows.x.square().sum(1)
    for step in range(sigmas.shape[1]):
        batch = (torch.rand(len(rows.y), generator=generator) < sample_rate).nonzero()[:, 0]
        sums = _clipped_sums(layers, rows.x.index_select(0, batch), rows.y[batch], squares[batch])
        for move, total in zip(moves, sums, strict=True):
            noise = torch.randn(total.shape[1:], generator=generator)
            total.addcmul_(sigmas[:, step, None, None], noise, value=CLIP)
            move.zero_().grad = total.div_(sample_rate * len(rows.y))
        optimizer.step()
        for layer, move in zip(layers, moves, strict=True):
            layer.addcmul_(rates[:, step, None, None], move)
        if step + 1 in stops:
            saved.append([layer.clone() for layer in layers])
    return [torch.stack(checkpoints, 1) for checkpoints in zip(*saved, strict=True)]
