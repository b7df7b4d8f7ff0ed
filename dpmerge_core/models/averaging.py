"""The weighted average of checkpoints, a slice of one model in memory at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from dpmerge_core import progress
from dpmerge_core.messages import InputError
from dpmerge_core.models import lora
from dpmerge_core.portfolio.checkpoint import read_checkpoint
from dpmerge_core.portfolio.tensors import Tensors, load_tensors
from dpmerge_core.portfolio.values import Model

_SLICES = 8
_LEAST_SLICE = 2**22

Load = Callable[[Model], Tensors]


def load(model: Model) -> Tensors:
    """The model's tensors, provided that its file is still the one that was accounted for."""
    assert model.file and model.checkpoint
    if (
        not model.file.is_file()
        or read_checkpoint(model.file).fingerprint != model.checkpoint.fingerprint
    ):
        raise InputError(f"{model.file.name}: it has changed since it was read. Load it again.")
    return load_tensors(model.file)


def average(models: Sequence[Model], weights: Sequence[float], load: Load = load) -> Tensors:
    """Σ weightᵢ·θᵢ, in the first model's key order and dtypes."""
    shapes = lora.shapes_of(models[0])
    adapters = lora.adapters(shapes) if len(models) > 1 else []
    plain = {key: shape for key, shape in shapes.items() if not (adapters and lora.is_factor(key))}
    merged: Tensors = {}
    for keys in progress.track(list(_slices(plain)), "Averaging the weights…"):
        merged |= _average_of(keys, models, weights, load)
    if adapters:
        _merge_adapters(merged, adapters, models, weights, load)
    return {key: merged[key] for key in shapes}


def _slices(shapes: lora.Shapes) -> Iterator[list[str]]:
    most = max(_LEAST_SLICE, sum(map(math.prod, shapes.values())) // _SLICES)
    keys: list[str] = []
    size = 0
    for key, shape in shapes.items():
        keys, size = [*keys, key], size + math.prod(shape)
        if size >= most:
            yield keys
            keys, size = [], 0
    if keys:
        yield keys


def _average_of(
    keys: list[str], models: Sequence[Model], weights: Sequence[float], load: Load
) -> Tensors:
    facts = [model.checkpoint.tensors for model in models if model.checkpoint]
    total: Tensors = {}
    dtypes: dict[str, torch.dtype] = {}

    def add(tensors: Tensors, weight: float) -> None:
        for key in keys:
            tensor, first = tensors[key], key not in total
            dtype = dtypes.setdefault(key, tensor.dtype)
            # Frozen tensors stay exact, and counters have no average.
            if not dtype.is_floating_point or len({f[key].digest for f in facts}) == 1:
                if first:
                    total[key] = tensor.clone()
            elif first:
                wide = torch.float64 if dtype == torch.float64 else torch.float32
                total[key] = tensor.to(wide, copy=True).mul_(weight)
            else:
                total[key].add_(tensor.to(total[key].dtype), alpha=weight)

    for model, weight in zip(models, weights, strict=True):
        add(load(model), weight)
    return {key: total.pop(key).to(dtype).contiguous() for key, dtype in dtypes.items()}


def merged_rank(models: Sequence[Model]) -> int:
    """The rank that holds the models' summed updates exactly."""
    all_shapes = map(lora.shapes_of, models)
    return sum(max(shapes[one.a][0] for one in lora.adapters(shapes)) for shapes in all_shapes)


def _merge_adapters(
    merged: Tensors,
    adapters: list[lora.Adapter],
    models: Sequence[Model],
    weights: Sequence[float],
    load: Load,
) -> None:
    """Into the base weight where the file has it. Else as one adapter, whose alpha is its rank."""
    factors = [
        {key: tensor.clone() for key, tensor in load(model).items() if lora.is_factor(key)}
        for model in models
    ]
    holders, rank = {lora.plain_name(key): key for key in merged}, merged_rank(models)
    for one in adapters:
        terms = [
            (weight * lora.scale(model, len(own[one.a])), own[one.a], own[one.b])
            for model, weight, own in zip(models, weights, factors, strict=True)
        ]
        if (key := holders.get(one.target)) is None:
            merged[one.a], merged[one.b] = lora.refactored(terms, rank)
            continue
        shape = merged[key].shape
        change = sum(w * lora.update(one, a, b, shape, models[0]) for w, a, b in terms)
        merged[key] = (merged[key] + change).to(merged[key].dtype).contiguous()
        merged[one.a], merged[one.b] = (torch.zeros_like(factor) for factor in terms[0][1:])
