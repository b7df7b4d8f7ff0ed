"""The weighted average of checkpoints, a slice of one model in memory at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from dpmerge_core.common import progress
from dpmerge_core.common.errors import InputError
from dpmerge_core.portfolio.model import Model
from dpmerge_core.reading.checkpoints.checkpoint import read_checkpoint
from dpmerge_core.reading.checkpoints.tensors import Tensors, load_tensors
from dpmerge_core.scoring import lora

_SLICES = 8
_LEAST_SLICE = 2**22
_CHUNK = 2**18

Load = Callable[[Model], Tensors]


def check_unchanged(model: Model) -> None:
    assert model.file
    if not model.file.is_file() or read_checkpoint(model.file).fingerprint != model.fingerprint:
        raise InputError(f"{model.file.name}: it has changed since it was read. Load it again.")


def load(model: Model) -> Tensors:
    """The model's tensors, provided that its file is still the one that was accounted for."""
    assert model.file
    check_unchanged(model)
    return load_tensors(model.file)


def average(models: Sequence[Model], weights: Sequence[float], load: Load = load) -> Tensors:
    """Σ weightᵢ·θᵢ, in the first model's key order and dtypes."""
    shapes = lora.shapes_of(models[0])
    adapters = lora.adapters(shapes) if len(models) > 1 else []
    plain = {key: shape for key, shape in shapes.items() if not (adapters and lora.is_factor(key))}
    assert models[0].checkpoint
    types = {key: facts.dtype for key, facts in models[0].checkpoint.tensors.items()}
    # Allocated first: among the short-lived sums they would leave the heap full of holes.
    merged = {
        key: torch.empty(shape, dtype=getattr(torch, types[key].removeprefix("torch.")))
        for key, shape in plain.items()
    }
    for keys in progress.track(list(_slices(plain)), "Averaging the weights…"):
        _average_into({key: merged[key] for key in keys}, models, weights, load)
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


def _average_into(
    merged: Tensors, models: Sequence[Model], weights: Sequence[float], load: Load
) -> None:
    facts = [model.checkpoint.tensors for model in models if model.checkpoint]
    # Frozen tensors stay exact, and counters have no average.
    total = {
        key: torch.zeros_like(out, dtype=out.dtype if out.dtype == torch.float64 else torch.float32)
        for key, out in merged.items()
        if out.is_floating_point() and len({f[key].digest for f in facts}) > 1
    }

    def add(tensors: Tensors, weight: float, first: bool) -> None:
        for key in merged.keys() - total.keys() if first else ():
            merged[key].copy_(tensors[key])
        for key, whole in total.items():
            ours, theirs = (t.reshape(-1).split(_CHUNK) for t in (whole, tensors[key]))
            for part, more in zip(ours, theirs, strict=True):
                part.add_(more.to(part.dtype), alpha=weight)

    for at, (model, weight) in enumerate(zip(models, weights, strict=True)):
        add(load(model), weight, first=not at)
    for key, whole in total.items():
        merged[key].copy_(whole)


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
