"""`watch` for trainers: `Lightning` and `HuggingFace`. Each imports its library on first use."""

from importlib import import_module
from typing import Any

_MODULES = {"Lightning": "lightning", "HuggingFace": "huggingface"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"dpmerge_core.training.callbacks.{_MODULES[name]}"), name)
