"""Opens checkpoint files without running anything in them, and finds the weights inside."""

import argparse
import collections
import threading
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from dpmerge_core.messages import InputError, quoted
from dpmerge_core.portfolio import limits

Tensors = dict[str, torch.Tensor]

_WRAPPERS = frozenset({"_module", "module", "_orig_mod"})
_WEIGHT_KEYS = (
    "module_state_dict", "model_state_dict", "state_dict", "model_state", "model", "net",
    "network", "weights", "params",
)  # fmt: skip
_NOT_WEIGHTS = ("optim", "sched", "scaler", "rng", "random", "callback", "loop", "accountant")
_RESAVE = "torch.save(model.state_dict(), 'model.pt')"
# torch's list of allowed classes belongs to the whole process.
_ALLOWING = threading.Lock()


class StandIn:
    """Takes the place of any class or function that a pickle names and we do not allow."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_tensors(path: Path) -> Tensors:
    """The weights under the user's own names, less any wrapper prefix."""
    return find_weights(open_checkpoint(path), path)


def open_checkpoint(path: Path) -> Any:
    """The file's contents. A safetensors header's metadata comes under '__metadata__'."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start[8:] == b"{" and not start.startswith((b"PK\x03\x04", b"\x80\x02\x8a")):
            with safetensors.safe_open(path, "pt") as opened:
                tensors = {name: opened.get_tensor(name) for name in opened.offset_keys()}
                return {"state_dict": tensors, "__metadata__": opened.metadata() or {}}
        if not start.startswith(b"PK"):
            return _unpickle(path, [])
        limits.check_archive(path)
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if all(name.endswith(".npy") for name in names):
            with np.load(path, allow_pickle=False) as arrays:
                return {k: torch.from_numpy(a) for k, a in arrays.items() if a.dtype.kind in "fiub"}
        if any(name.endswith("/constants.pkl") for name in names):
            raise _whole_module(path)
        return _unpickle(path, torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except InputError:
        raise
    except Exception as error:
        if "torch.nn.modules" in str(error):
            raise _whole_module(path) from None
        raise InputError(
            f"{path.name}: this is not a model file that can be read safely, or it is cut short. "
            f"Copy it again, or save the weights with {_RESAVE}."
        ) from None


def _whole_module(path: Path) -> InputError:
    return InputError(
        f"{path.name}: this is a whole pickled module, and opening it would run its code. "
        "Where you trust it, save its weights: "
        f"torch.save(torch.load({path.name!r}, weights_only=False).state_dict(), 'weights.pt')"
    )


def _unpickle(path: Path, unknown: list[str]) -> Any:
    scalar = np.float64(0).__reduce__()[0]
    allowed: dict[str, Any] = {
        "numpy.core.multiarray.scalar": scalar,
        "numpy._core.multiarray.scalar": scalar,
        "numpy.dtype": np.dtype,
        "argparse.Namespace": argparse.Namespace,
    }
    for name in unknown:
        # Lightning's hyperparameters are a dict under another name.
        is_dict = name.endswith((".AttributeDict", ".EasyDict"))
        allowed.setdefault(name, collections.OrderedDict if is_dict else StandIn)
    dtypes = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"]
    safe: list[Any] = [*((value, name) for name, value in allowed.items()), *dtypes]
    try:
        with (
            _ALLOWING,
            torch.serialization.safe_globals(safe),
            warnings.catch_warnings(action="ignore"),
        ):
            contents = torch.load(path, map_location="cpu", weights_only=True)
        find_weights(contents, path)
    except Exception:
        if any(name.startswith("torch.nn.modules") for name in unknown):
            raise _whole_module(path) from None
        raise
    return contents


def find_weights(contents: Any, path: Path) -> Tensors:
    found = dict(_weights(contents, path, 0, set()))
    if not any(tensor.is_floating_point() and tensor.numel() for tensor in found.values()):
        raise InputError(f"{path.name}: it holds no model weights. Save them with {_RESAVE}.")
    for name, tensor in found.items():
        plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)
        if not plain or tensor.is_complex() or tensor.is_nested:
            raise InputError(
                f"{path.name}: {quoted(name)} is sparse, quantised, complex or empty. "
                "Save the model as it was trained, in plain floating point."
            )
    if sum(tensor.nbytes for tensor in found.values()) > limits.EXPANDED_BYTES:
        raise InputError(
            f"{path.name}: its tensors pass {limits.EXPANDED_BYTES >> 30} GB, the limit."
        )
    bare = {_unwrapped(name): tensor.detach() for name, tensor in found.items()}
    return bare if len(bare) == len(found) else {k: t.detach() for k, t in found.items()}


def _unwrapped(name: str) -> str:
    *parents, leaf = name.split(".")
    return ".".join([*(part for part in parents if part not in _WRAPPERS), leaf])


def _weights(node: Any, path: Path, depth: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if depth > limits.NESTING:
        raise InputError(f"{path.name}: it nests over {limits.NESTING} deep. Use {_RESAVE}.")
    if isinstance(node, list | tuple) and depth == 0 and node:
        node = node[0]
    if not isinstance(node, Mapping) or id(node) in seen:
        return
    seen.add(id(node))
    for key in _WEIGHT_KEYS if depth < 3 else ():
        # At the top, 'model' wraps the weights. Deeper, a lone wrapper does too.
        wraps = depth == 0 or "state" in key or len(node) == 1
        if wraps and (inner := list(_weights(node.get(key), path, depth + 1, seen))):
            yield from inner
            return
    entries = {key: value for key, value in node.items() if isinstance(key, str)}
    loose = {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}
    groups = {
        key: inner
        for key, value in entries.items()
        if not any(word in key.lower() for word in _NOT_WEIGHTS)
        and (inner := list(_weights(value, path, depth + 1, seen)))
    }
    if depth == 0 and len(groups) == 1:
        yield from next(iter(groups.values()))
        return
    for key, inner in groups.items():
        yield from ((f"{key}.{name}", tensor) for name, tensor in inner)
    for key, tensor in loose.items():
        # A loss or a generator's state beside the weights has had no noise, and must not ship.
        extra = "." not in key and (
            "rng" in key or "loss" in key or (len(loose) < len(node) and tensor.ndim == 0)
        )
        if not extra and not (groups and depth == 0):
            yield key, tensor
