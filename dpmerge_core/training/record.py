"""Saves an Opacus model as safetensors, with all the metadata that its ε needs."""

import hashlib
import json
import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from dpmerge_core.common.errors import InputError
from dpmerge_core.formats import recorder
from dpmerge_core.formats.rows import Row
from dpmerge_core.formats.runs import StoredRun
from dpmerge_core.ledger import commands
from dpmerge_core.portfolio import own_steps, seeds
from dpmerge_core.portfolio.metadata import Training, parse_row
from dpmerge_core.reading.checkpoints import arguments
from dpmerge_core.reading.tables.columns import column_for


@dataclass
class _Run:
    """What the checkpoints of one optimizer have shown so far."""

    run_id: str = field(default_factory=recorder.new_run_id)
    steps: int = 0  # as counted here, which a reloaded accountant cannot change
    settings: list[tuple[str | None, float]] = field(default_factory=list)  # learning rate, clip
    seeds: list[str] = field(default_factory=list)
    states: dict[bytes, int] = field(default_factory=dict)  # of the noise generator, to the steps
    repeats_noise: bool = False


_runs: "WeakKeyDictionary[Any, _Run]" = WeakKeyDictionary()
_seeds_used: set[str] = set()


def _warn(message: str) -> None:
    warnings.warn(f"dpmerge.record: {message}", stacklevel=4)


def record(
    path: str | os.PathLike[str],
    *,
    engine: Any,
    module: Any,
    optimizer: Any,
    data_loader: Any,
    ledger: bool = False,
    **metadata: object,
) -> Path:
    """Writes a checkpoint, with all the metadata that its ε needs.

    The weights are written even if the metadata is then found wanting, so that no training is lost
    to a typo.

    Args:
        path: The file to write. It gets the suffix .safetensors.
        engine: Opacus's PrivacyEngine.
        module: As make_private returned it.
        optimizer: As make_private returned it.
        data_loader: As make_private returned it.
        ledger: Whether to log the run against its dataset.
        **metadata: Columns of the runs table, such as dataset, unit and parent.

    Example:
        >>> for x, y in loader:
        ...     optimizer.zero_grad()
        ...     torch.nn.functional.cross_entropy(model(x), y).backward()
        ...     _ = optimizer.step()
        >>> dpmerge.record("mine/a", engine=engine, module=model, optimizer=optimizer,
        ...                data_loader=loader, dataset="patients 2026").name
        'a.safetensors'
    """
    from safetensors.torch import save_file

    from dpmerge_core.reading.checkpoints.tensors import unwrapped
    from dpmerge_core.scoring.networks import tracing

    path = Path(path)
    if path.suffix != ".safetensors":
        path = path.with_name(f"{path.name}.safetensors")
    cells = _training(engine, optimizer, data_loader) | _adapter_settings(module)
    if "architecture" not in metadata and (layers := tracing.layers_of(module)):
        cells["layers"] = layers
    for key, value in metadata.items():
        value = getattr(value, "tolist", lambda plain=value: plain)()
        if value is not None:
            text = json.dumps(value) if isinstance(value, list | tuple) else str(value)
            cells[column_for(key) or key] = text
    # Copies, since safetensors refuses tied weights.
    tensors = {
        unwrapped(k): t.detach().cpu().contiguous().clone() for k, t in module.state_dict().items()
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, recorder.header(cells))
    try:
        if unknown := [key for key in cells if not column_for(key)]:
            raise InputError(f"{path.name}: {unknown[0]} is no column of the runs table.")
        training = parse_row(Row(path.name, cells), "as recorded")
        if ledger:
            _log(path, training)
    except InputError as error:
        warnings.warn(f"{error} The weights are saved.", stacklevel=2)
    return path


def _log(path: Path, training: Training) -> None:
    from dpmerge_core.ledger import store
    from dpmerge_core.reading.checkpoints.checkpoint import read_checkpoint

    if not (training.dataset and training.run_id):
        raise InputError(f"{path.name}: ledger=True needs dataset, so the run was not logged.")
    if run := own_steps.resolve(path.name, path.name, [(path.name, training)]).run:
        stored = StoredRun.of(replace(run, group=training.records_per_person or 1), training.run_id)
        fingerprint = read_checkpoint(path).fingerprint
        commands.log_training(store.installation(), training.dataset, stored, fingerprint)


def _adapter_settings(module: Any) -> dict[str, str]:
    configs: dict[str, Any] = next(
        (m.peft_config for m in module.modules() if hasattr(m, "peft_config")), {}
    )
    if len(configs) != 1 or getattr(config := next(iter(configs.values())), "alpha_pattern", True):
        return {}
    cells = {
        key: str(getattr(config, key)) for key in ("lora_alpha", "use_rslora", "fan_in_fan_out")
    }
    base = config.base_model_name_or_path
    return cells | ({"architecture": f"hf:{base}"} if base else {})


def _history(engine: Any, optimizer: Any) -> list[list[Any]]:
    """From the accountant that this optimizer's steps really go to."""
    held = (cell.cell_contents for cell in getattr(optimizer.step_hook, "__closure__", None) or ())
    accountant = next((one for one in held if hasattr(one, "history")), engine.accountant)
    if accountant is not engine.accountant:
        _warn("this optimizer belongs to another engine, whose history is used.")
    if not accountant.history:
        _warn("the accountant has seen no step, so this checkpoint has no ε of its own.")
    return [[float(sigma), float(rate), int(steps)] for sigma, rate, steps in accountant.history]


def _run_of(optimizer: Any, steps: int) -> _Run:
    if (run := _runs.get(optimizer)) is None:
        run = _runs[optimizer] = _Run(steps=steps)
        optimizer.original_optimizer.register_step_post_hook(
            lambda *args: setattr(run, "steps", run.steps + 1)
        )
    elif run.steps != steps:
        # A branch from an earlier checkpoint is no continuation of what was recorded.
        run.run_id, run.steps, run.states = recorder.new_run_id(), steps, {}
        _warn(
            "the accountant was reloaded, so this is a new run. If the weights were not reloaded "
            "with it, pass parent=."
        )
    return run


def _training(engine: Any, optimizer: Any, loader: Any) -> dict[str, str]:
    if not hasattr(optimizer, "noise_multiplier"):
        raise InputError("optimizer must be the one that make_private returned.")
    history = _history(engine, optimizer)
    run = _run_of(optimizer, sum(steps for _, _, steps in history))
    cells = arguments.optimizer_cells({"param_groups": optimizer.param_groups})
    run.settings.append((cells.get("learning_rate"), float(optimizer.max_grad_norm)))
    if len(set(run.settings)) > 1:
        cells.pop("learning_rate", None)
        cells["lr_schedule"] = "varies"
    if type(optimizer).__name__ not in ("DPOptimizer", "DPOptimizerFastGradientClipping"):
        # Per-layer and adaptive clipping keep their certified ε, but do not pool step by step.
        cells["optimizer"] = f"{cells['optimizer']} under {type(optimizer).__name__}"
    return {
        **cells,
        **({} if optimizer.secure_mode else _randomness(run, optimizer, loader)),
        "history": json.dumps(history),
        "run_id": run.run_id,
        "max_grad_norm": repr(run.settings[0][1]),
        "sampling": _sampling(loader),
        "dataset_size": str(len(loader.dataset)),
    }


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


def _randomness(run: _Run, optimizer: Any, loader: Any) -> dict[str, str]:
    """Every seed so far, as a digest. One that can be guessed is no secret, and is shown too."""
    import torch

    device = optimizer.params[0].device
    usual = (
        torch.cuda.default_generators[device.index]
        if device.type == "cuda"
        else torch.default_generator
    )
    generators = [optimizer.generator or usual]
    if _sampling(loader) == "poisson":
        # Amplification needs the batches to be secret and independent too.
        generators.append(_sampler(loader).generator or torch.default_generator)
    for seed in (str(generator.initial_seed()) for generator in generators):
        if seed not in run.seeds:
            if seed in _seeds_used:
                _warn(
                    f"an earlier run had this seed, so the two cannot be averaged. {seeds.RESEED}"
                )
            run.seeds.append(seed)
            _seeds_used.add(seed)
    state = hashlib.sha256(generators[0].get_state().numpy().tobytes()).digest()
    if run.states.setdefault(state, run.steps) != run.steps and not run.repeats_noise:
        run.repeats_noise = True
        _warn(
            "the generator was reseeded within the run, so its noise repeats and it has no ε. "
            f"{seeds.RESEED}"
        )
    cells = {"seed_digest": " ".join(map(seeds.digest, run.seeds))}
    if guessable := list(filter(seeds.guessable, run.seeds)):
        cells["seed"] = guessable[0]
    return cells | ({"mechanism": "repeated noise"} if run.repeats_noise else {})
