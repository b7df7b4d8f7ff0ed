"""Reads the facts out of a checkpoint: its fingerprint, Opacus's history, the optimizer."""

import argparse
import hashlib
import numbers
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dpmerge_core import storage
from dpmerge_core.messages import InputError, quoted
from dpmerge_core.portfolio import limits, tables
from dpmerge_core.portfolio.columns import Row, column_for, parse_history
from dpmerge_core.portfolio.facts import Checkpoint, TensorFacts
from dpmerge_core.portfolio.tensors import Tensors, find_weights, open_checkpoint
from dpmerge_core.steps import Phase

# A script's arguments say what was planned, not what ran, so they never supply σ, q or T.
_FROM_ARGUMENTS = frozenset({
    "seed", "max_grad_norm", "microbatch_size", "records_per_person", "poisson_sampling"
})  # fmt: skip
_ARGUMENT_KEYS = ("args", "config", "cfg", "hparams", "hyper_parameters", "metadata")


def read_checkpoint(path: Path) -> Checkpoint:
    return _read(path, storage.stamp(path))


@lru_cache(maxsize=4 * limits.MODELS)
def _read(path: Path, stamp: object) -> Checkpoint:
    contents = open_checkpoint(path)
    weights = find_weights(contents, path)
    facts = {name: _facts(path, name, tensor) for name, tensor in weights.items()}
    extras = contents if isinstance(contents, Mapping) else {}
    header = extras.get("__metadata__")
    pairs = header.items() if isinstance(header, Mapping) else ()
    metadata, notices = tables.read_pairs(
        path.name, [(str(k), v) for k, v in pairs if k != "format"]
    )
    arguments, _ = tables.read_pairs(f"{path.name}, saved arguments", list(_arguments(extras)))
    return Checkpoint(
        fingerprint=fingerprint(facts),
        tensors=facts,
        history=_history(extras, path),
        rows=(metadata, Row(f"{path.name}, optimizer state", _optimizer(extras)), arguments),
        notices=tuple(notices),
        class_sums=_class_sums(weights),
    )


def fingerprint(facts: Mapping[str, TensorFacts]) -> str:
    """Stored draws are filed under this, so its definition cannot change."""
    lines = (f"{name}:{facts[name].shape}:{facts[name].digest}\n" for name in sorted(facts))
    return hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest()


def _facts(path: Path, name: str, tensor: torch.Tensor) -> TensorFacts:
    digest = hashlib.sha256()
    for chunk in tensor.reshape(-1).split(2**20):
        # Hashed as float64, so that saving in a wider type keeps the fingerprint.
        values = chunk.double().contiguous().numpy()
        if np.isnan(values).any() or ("mask" not in name and np.isinf(values).any()):
            raise InputError(
                f"{path.name}: {quoted(name)} holds NaN or infinite values, so the training "
                "diverged. Use an earlier checkpoint, or leave this model out."
            )
        digest.update(values.data)
    return TensorFacts(tuple(tensor.shape), str(tensor.dtype), digest.hexdigest())


def _mappings(node: Any) -> Iterator[Mapping[Any, Any]]:
    """Every dict in the file, level by level, each once."""
    level = [node]
    seen: set[int] = set()
    for _ in range(limits.NESTING):
        fresh = {id(n): n for n in level if isinstance(n, Mapping | list) and id(n) not in seen}
        seen.update(fresh)
        yield from (n for n in fresh.values() if isinstance(n, Mapping))
        level = [v for n in fresh.values() for v in (n.values() if isinstance(n, Mapping) else n)]


def _history(extras: Mapping[Any, Any], path: Path) -> tuple[Phase, ...]:
    found = [m["history"] for m in _mappings(extras) if "history" in m and "mechanism" in m]
    try:
        histories = set(map(parse_history, found))
    except ValueError as error:
        raise InputError(f"{path.name}: the accountant's history {error}.") from None
    if len(histories) > 1:
        raise InputError(
            f"{path.name}: it holds the states of several accountants. Save only the weights, "
            "and list all the steps in the runs table's history column."
        )
    return histories.pop() if histories else ()


def _optimizer(extras: Mapping[Any, Any]) -> dict[str, str]:
    states = (
        m["param_groups"] for m in _mappings(extras) if isinstance(m.get("param_groups"), list)
    )
    groups = [group for state in states for group in state if isinstance(group, Mapping)]
    if not groups:
        return {}

    def values(key: str) -> set[float]:
        return {float(g[key]) for g in groups if isinstance(g.get(key), numbers.Real)}

    if any("betas" in group for group in groups):
        return {"optimizer": "adam"}
    if not all("dampening" in group for group in groups):
        return {"optimizer": "other"}
    cells = {"optimizer": "sgd"}
    if any(values("nesterov") | values("dampening")) or len(values("momentum")) > 1:
        cells["optimizer"] = "sgd with Nesterov or mixed momentum"
    elif momentum := values("momentum"):
        cells["momentum"] = repr(momentum.pop())
    # The saved rate is only the last one.
    rates = values("lr")
    scheduled = values("initial_lr") or any("lr_sched" in str(k) and extras[k] for k in extras)
    if scheduled or len(rates) != 1 or not min(rates) > 0:
        cells["lr_schedule"] = "varies"
    else:
        cells["learning_rate"] = repr(rates.pop())
    return cells


def _arguments(extras: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    found: dict[str, Any] = {}
    for group in (extras, *(extras.get(key) for key in _ARGUMENT_KEYS)):
        group = vars(group) if isinstance(group, argparse.Namespace) else group
        for key, value in group.items() if isinstance(group, Mapping) else ():
            value = value.item() if isinstance(value, np.generic) else value
            name = column_for(str(key))
            # A one-letter alias means too many things in a script.
            if name in _FROM_ARGUMENTS and len(str(key)) > 1 and isinstance(value, int | float):
                found.setdefault(name, value)
    yield from ((name, value) for name, value in found.items() if name != "max_grad_norm" or value)


def _class_sums(weights: Tensors) -> dict[str, tuple[NDArray[np.float64], float]]:
    """Key order does not say which layer is last, so this keeps the three with fewest outputs."""
    layers = [
        (name, t) for name, t in weights.items()
        if t.ndim == 2 and t.is_floating_point() and t.shape[0] > 1 and t.shape[1] >= 8
    ]  # fmt: skip
    sums = {}
    for name, tensor in sorted(layers, key=lambda layer: (layer[1].shape[0], layer[0]))[:3]:
        part = tensor[:, :2048].double()
        round_off = float(part.norm()) * max(torch.finfo(tensor.dtype).eps, 1e-6)
        sums[name] = (part.sum(dim=0).numpy(), round_off)
    return sums
