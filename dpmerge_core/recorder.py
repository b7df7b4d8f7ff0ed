"""Saves an Opacus model as safetensors, with all the metadata that its ε needs."""

import json
import os
import secrets
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from dpmerge_core.messages import InputError
from dpmerge_core.portfolio import arguments, seeds
from dpmerge_core.portfolio.columns import Row, column_for, parse_row

FORMAT_VERSION = 1


@dataclass
class _Run:
    """What stays the same across the checkpoints of one optimizer."""

    cells: dict[str, str]
    rates: set[str | None] = field(default_factory=set)


_runs: "WeakKeyDictionary[Any, _Run]" = WeakKeyDictionary()
_seeds_used: set[str] = set()


def record(
    path: str | os.PathLike[str],
    *,
    engine: Any,
    module: Any,
    optimizer: Any,
    data_loader: Any,
    **metadata: object,
) -> Path:
    """Writes a checkpoint. `module`, `optimizer` and `data_loader` are what make_private returned.

    `metadata` takes the runs table's columns, such as dataset, unit and parent. The weights are
    written even if the metadata is then found wanting, so that no training is lost to a typo.
    """
    from safetensors.torch import save_file

    from dpmerge_core.models.networks import tracing
    from dpmerge_core.portfolio.tensors import unwrapped

    path = Path(path)
    if path.suffix != ".safetensors":
        path = path.with_name(f"{path.name}.safetensors")
    cells = _training(engine, optimizer, data_loader)
    if "architecture" not in metadata and (layers := tracing.layers_of(module)):
        cells["layers"] = layers
    for key, value in metadata.items():
        if value is not None:
            text = json.dumps(value) if isinstance(value, list | tuple) else str(value)
            cells[column_for(key) or key] = text
    # Copies, since safetensors refuses tied weights.
    tensors = {
        unwrapped(k): t.detach().cpu().contiguous().clone() for k, t in module.state_dict().items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, {"format": "pt", "dpmerge_version": str(FORMAT_VERSION), **cells})
    try:
        if unknown := [key for key in cells if not column_for(key)]:
            raise InputError(f"{path.name}: {unknown[0]} is no column of the runs table.")
        parse_row(Row(path.name, cells), "as recorded")
    except InputError as error:
        warnings.warn(f"{error} The weights are saved.", stacklevel=2)
    return path


def _training(engine: Any, optimizer: Any, loader: Any) -> dict[str, str]:
    if not hasattr(optimizer, "noise_multiplier"):
        raise InputError("optimizer must be the one that make_private returned.")
    if optimizer not in _runs:
        _runs[optimizer] = _Run({"run_id": secrets.token_hex(8), **_seed(optimizer, loader)})
    run = _runs[optimizer]
    run.cells.setdefault("max_grad_norm", repr(float(optimizer.max_grad_norm)))
    cells = arguments.optimizer_cells({"param_groups": optimizer.param_groups}) | run.cells
    run.rates.add(cells.get("learning_rate"))
    if len(run.rates) > 1 or float(optimizer.max_grad_norm) != float(cells["max_grad_norm"]):
        cells.pop("learning_rate", None)
        cells["lr_schedule"] = "varies"
    if type(optimizer).__name__ not in ("DPOptimizer", "DPOptimizerFastGradientClipping"):
        # Per-layer and adaptive clipping keep their certified ε, but do not pool step by step.
        cells["optimizer"] = f"{cells['optimizer']} under {type(optimizer).__name__}"
    history = [[float(s), float(q), int(n)] for s, q, n in engine.accountant.history]
    cells |= {"history": json.dumps(history)} if history else {}
    return cells | {"sampling": _sampling(loader), "dataset_size": str(len(loader.dataset))}


def _sampler(loader: Any) -> Any:
    """Opacus's and torch's batch samplers each wrap the one that picks the records."""
    sampler = loader.batch_sampler or loader.sampler
    while hasattr(sampler, "sampler"):
        sampler = sampler.sampler
    return sampler


def _sampling(loader: Any) -> str:
    sampler = _sampler(loader)
    name = type(sampler).__name__
    if name.endswith("UniformWithReplacementSampler"):
        return "poisson"
    once_an_epoch = (
        "RandomSampler",
        "SequentialSampler",
        "SubsetRandomSampler",
        "DistributedSampler",
    )
    # Any other sampler may use a record twice an epoch. Its name makes dpmerge refuse the model.
    return (
        "shuffle" if name in once_an_epoch and not getattr(sampler, "replacement", False) else name
    )


def _seed(optimizer: Any, loader: Any) -> dict[str, str]:
    """A guessable seed is no secret. Any other is recorded only as a digest."""
    import torch

    if optimizer.secure_mode:
        return {}
    on_gpu = optimizer.params[0].is_cuda
    default = torch.cuda.initial_seed() if on_gpu else torch.initial_seed()
    noise = optimizer.generator.initial_seed() if optimizer.generator else default
    found = [str(noise)]
    if _sampling(loader) == "poisson":
        # Amplification needs the batches to be secret too.
        generator = _sampler(loader).generator
        found.append(str(generator.initial_seed() if generator else torch.initial_seed()))
    seed = next(filter(seeds.guessable, found), found[0])
    if seed in _seeds_used:
        message = f"An earlier run had this seed, so the two cannot be averaged. {seeds.RESEED}"
        warnings.warn(message, stacklevel=4)
    _seeds_used.add(seed)
    shown = {"seed": seed} if seeds.guessable(seed) else {}
    return shown if shown and seed == found[0] else {**shown, "seed_digest": seeds.digest(found[0])}
