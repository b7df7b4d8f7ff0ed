"""The weighted average of checkpoints, a slice of one model in memory at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from dpmerge_core.common import progress
from dpmerge_core.common.errors import InputError
from dpmerge_core.portfolio.model import Model
from dpmerge_core.reading.checkpoints.adapter_keys import is_adapter_key
from dpmerge_core.reading.checkpoints.described import read_described
from dpmerge_core.reading.checkpoints.tensors import Tensors, load_tensors
from dpmerge_core.scoring import adapter_average, lora

_SLICES = 8
_LEAST_SLICE = 2**22
_CHUNK = 2**18

Load = Callable[[Model], Tensors]


def check_unchanged(model: Model) -> None:
    assert model.file and model.checkpoint
    then, now = model.checkpoint, model.file.is_file() and read_described(model.file)
    if (
        not now
        or any(
            getattr(now, fact) != getattr(then, fact)
            for fact in ("fingerprint", "adapter", "labels")
        )
        or now.tensors.keys() != then.tensors.keys()
    ):
        raise InputError(
            f"{model.file.name}: it has changed or gone since it was read. Load it again."
        )


def load(model: Model) -> Tensors:
    """The model's tensors, provided that its file is still the one that was accounted for."""
    assert model.file
    check_unchanged(model)
    return load_tensors(model.file)


def average(
    models: Sequence[Model],
    weights: Sequence[float],
    load: Load = load,
    base: Callable[[], Tensors] = dict,
) -> Tensors:
    """Σ weightᵢ·θᵢ, in the first model's key order and dtypes.

    `base` gives the frozen weights under adapters. Only PiSSA, OLoRA and DoRA need them.
    """
    shapes = lora.shapes_of(models[0])
    adapters = lora.adapters(shapes) if len(models) > 1 else []
    plain = {key: shape for key, shape in shapes.items() if not (adapters and is_adapter_key(key))}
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
        adapter_average.add_to(merged, models, weights, load, base)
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
