"""Runs linear models and MLPs from their tensors, with no model code."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, pairwise

import torch
from torch.nn import functional

from dpmerge_core.messages import listing
from dpmerge_core.models import Unscorable
from dpmerge_core.portfolio.facts import TensorFacts
from dpmerge_core.portfolio.tensors import Tensors

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Network:
    forward: Callable[[Tensors, torch.Tensor], torch.Tensor]
    description: str
    width: int | None = None  # how many inputs it takes, where that is known


def activation_of(name: str | None) -> Callable[[torch.Tensor], torch.Tensor]:
    if name is None:
        raise Unscorable(
            "its tensors do not tell the activation. Set the activation column (relu, "
            "tanh, gelu, …)."
        )
    return (lambda x: x) if name == "identity" else getattr(functional, name)


def infer(facts: Mapping[str, TensorFacts], activation: str | None) -> Network | None:
    """None where the tensors are not those of linear layers alone."""
    shapes = {key: fact.shape for key, fact in facts.items()}
    layers = {
        key.removesuffix("weight"): shape
        for key, shape in shapes.items()
        if key.split(".")[-1] == "weight" and len(shape) == 2
    }
    biases = {f"{layer}bias": shape[:1] for layer, shape in layers.items()}
    if not layers or any(
        key.removesuffix("weight") not in layers and biases.get(key) != shape
        for key, shape in shapes.items()
    ):
        return None
    order = in_running_order(layers)
    between = activation_of(activation if len(order) > 1 else "identity")

    def forward(tensors: Tensors, x: torch.Tensor) -> torch.Tensor:
        x = x.flatten(1)
        for at, layer in enumerate(order):
            weight, bias = tensors[f"{layer}weight"], tensors.get(f"{layer}bias")
            x = between(x) if at else x
            x = functional.linear(x, weight.float(), None if bias is None else bias.float())
        return x

    sizes = " → ".join(map(str, [layers[order[0]][1], *(layers[layer][0] for layer in order)]))
    names = ", ".join(layer.rstrip(".") for layer in order)
    text = (
        f"a linear model, {sizes}"
        if len(order) == 1
        else f"an MLP, {sizes} ({names}), with {activation}"
    )
    return Network(forward, text, layers[order[0]][1])


def natural(name: str) -> list[tuple[int, str]]:
    """Sorts 'fc2' before 'fc10'."""
    return [(int(n or 0), word) for n, word in re.findall(r"(\d{1,9})|(\D+)", name)]


def in_running_order(layers: Shapes) -> list[str]:
    """Key order is the order of declaration or of the alphabet, so the widths decide."""

    def chains(start: list[str], left: list[str]) -> Iterator[list[str]]:
        if not left:
            yield start
        for layer in left:
            if next(budget, None) and (not start or layers[layer][1] == layers[start[-1]][0]):
                yield from chains([*start, layer], [other for other in left if other != layer])

    # Among layers of equal width, the first chain found follows the numbers in their names.
    budget = iter(range(1, 100_000))
    numbered = len({re.sub(r"\d+", "", layer) for layer in layers}) == 1
    given = sorted(layers, key=natural) if numbered else list(layers)
    if all(layers[a][0] == layers[b][1] for a, b in pairwise(given)):
        return given
    if len(layers) <= 200 and (found := list(islice(chains([], sorted(layers, key=natural)), 1))):
        return found[0]
    raise Unscorable(
        f"its layers ({listing(layer.rstrip('.') for layer in layers)}) do not form one chain."
    )
