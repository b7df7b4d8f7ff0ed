"""The weighted average of checkpoints, one model in memory at a time."""

from collections.abc import Callable, Sequence

import torch

from dpmerge_core.messages import InputError
from dpmerge_core.portfolio.checkpoint import read_checkpoint
from dpmerge_core.portfolio.tensors import Tensors, load_tensors
from dpmerge_core.portfolio.values import Model


def load(model: Model) -> Tensors:
    """The model's tensors, provided that its file is still the one that was accounted for."""
    assert model.file and model.checkpoint
    if (
        not model.file.is_file()
        or read_checkpoint(model.file).fingerprint != model.checkpoint.fingerprint
    ):
        raise InputError(f"{model.file.name}: it has changed since it was read. Load it again.")
    return load_tensors(model.file)


def average(
    models: Sequence[Model], weights: Sequence[float], load: Callable[[Model], Tensors] = load
) -> Tensors:
    """Σ weightᵢ·θᵢ, in the first model's key order and dtypes."""
    facts = [model.checkpoint.tensors for model in models if model.checkpoint]
    total: Tensors = {}
    dtypes: dict[str, torch.dtype] = {}
    for model, weight in zip(models, weights, strict=True):
        for key, tensor in load(model).items():
            first = key not in total
            dtypes.setdefault(key, tensor.dtype)
            # Frozen tensors stay exact, and counters have no average.
            if not dtypes[key].is_floating_point or len({f[key].digest for f in facts}) == 1:
                if first:
                    total[key] = tensor.clone()
            elif first:
                total[key] = tensor.to(torch.promote_types(tensor.dtype, torch.float32)) * weight
            else:
                total[key].add_(tensor.to(total[key].dtype), alpha=weight)
    return {key: total.pop(key).to(dtype).contiguous() for key, dtype in dtypes.items()}
