"""The tensors that a network runs on: a checkpoint over its frozen base, with LoRA folded in."""

import re
from collections import defaultdict
from collections.abc import Sequence

from dpmerge_core.portfolio.model import Model, Portfolio
from dpmerge_core.reading.checkpoints.tensors import Tensors
from dpmerge_core.scoring import Unscorable, averaging, lora

# Lightning saves the loss function's buffers with the network.
_OF_THE_LOSS = re.compile(r"(criterion|loss\w*)\.(pos_)?weight")


def _running(model: Model) -> list[str]:
    """Its keys that the network uses. A wrapper may hold the network twice, under two names."""
    facts = model.checkpoint.tensors if model.checkpoint else {}
    keys = [key for key in facts if not (lora.is_spare(key) or _OF_THE_LOSS.fullmatch(key))]
    holders: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        top, _, rest = key.partition(".")
        holders[top][rest] = facts[key].digest
    first, *others = holders.values() or [{}]
    copies = bool(others) and "" not in first and all(other == first for other in others)
    return [key for key in keys if key.startswith(f"{next(iter(holders))}.")] if copies else keys


def base_of(model: Model, portfolio: Portfolio) -> Model | None:
    """The parent whose file holds what this one's leaves out."""
    parent = next((m for m in portfolio.models if m.name in model.ancestors[-1:]), None)
    if parent is None or parent.checkpoint is None:
        return None
    own = {lora.plain_name(key) for key in _running(model)}
    return parent if own < shapes(parent, portfolio).keys() else None


def shapes(model: Model, portfolio: Portfolio) -> dict[str, tuple[int, ...]]:
    base = base_of(model, portfolio)
    held = lora.shapes_of(model)
    own = {lora.plain_name(key): held[key] for key in _running(model)}
    return (shapes(base, portfolio) if base else {}) | own


def tensors(
    models: Sequence[Model],
    weights: Sequence[float],
    portfolio: Portfolio,
    preloaded: Tensors,
    load: averaging.Load,
) -> Tensors:
    """`preloaded` is what the network's own module holds."""
    first, merged = models[0], averaging.average(models, weights, load)
    base = base_of(first, portfolio)
    found = tensors([base], [1.0], portfolio, preloaded, load) if base else {}
    for key in _running(first):
        tensor = merged[key]
        found[lora.plain_name(key)] = tensor.float() if tensor.is_floating_point() else tensor
    for adapter in lora.adapters(lora.shapes_of(first)):
        weight = found.get(adapter.target, preloaded.get(adapter.target))
        if weight is None:
            raise Unscorable(
                "it holds adapters without their base. Add the base's checkpoint, and name it in "
                "the parent column."
            )
        a, b = merged[adapter.a], merged[adapter.b]
        scale = lora.scale(first, len(a)) if len(models) == 1 else 1.0
        found[adapter.target] = weight + scale * lora.update(adapter, a, b, weight.shape, first)
    return found
