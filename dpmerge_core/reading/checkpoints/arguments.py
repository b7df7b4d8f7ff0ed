"""What a script saved beside the weights: its arguments, and its optimizer's settings."""

import argparse
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dpmerge_core.common import limits
from dpmerge_core.reading.tables.columns import COLUMNS, column_for
from dpmerge_core.reading.text import key_of

# Arguments say what was planned, not what ran, so they never supply σ, q or T.
_COUNTS = (
    "microbatch_size",
    "num_microbatches",
    "records_per_person",
    "gradient_accumulation_steps",
)
_RESUMED = frozenset({"resume", "resumefromcheckpoint", "resumepath", "initcheckpoint"})


def mappings(node: Any) -> Iterator[Mapping[Any, Any]]:
    """Every dict in the file, level by level, each once. Objects count by their attributes."""
    level = [node]
    seen: set[int] = set()
    for _ in range(limits.NESTING):
        opened = (
            vars(n) if isinstance(n, argparse.Namespace) else getattr(n, "state", n) for n in level
        )
        fresh = {id(n): n for n in opened if isinstance(n, Mapping | list) and id(n) not in seen}
        seen.update(fresh)
        yield from (n for n in fresh.values() if isinstance(n, Mapping))
        level = [v for n in fresh.values() for v in (n.values() if isinstance(n, Mapping) else n)]


def _scalars(node: Any) -> Iterator[tuple[str, Any]]:
    for mapping in mappings(node):
        for key, value in mapping.items():
            value = value.item() if isinstance(value, np.generic) else value
            # A one-letter alias means too many things in a script.
            if isinstance(key, str) and len(key) > 1 and isinstance(value, int | float | str):
                yield key, value


def raising_epsilon(node: Any) -> dict[str, Any]:
    """The settings, at any depth, that can make ε larger or void it. Of two, the costlier."""
    found: dict[str, Any] = {}
    for key, value in _scalars(node):
        name, number = column_for(key), not isinstance(value, str)
        if name == "poisson_sampling" and number:
            found[name] = bool(value) and found.get(name, True)
        elif name == "sampling" and _parsed(name, value) == "shuffle":
            found[name] = "shuffle"
        elif name in _COUNTS and number and value >= 1:
            costlier = min if name == "num_microbatches" else max
            found[name] = costlier(value, found.get(name, value))
        elif name == "seed" and type(value) is int and value != -1:
            found.setdefault(name, value)
    return found


def _parsed(column: str, value: object) -> object:
    try:
        return COLUMNS[column][0](str(value))
    except ValueError:
        return None


def stated(node: Any) -> dict[str, Any]:
    """The arguments that count as metadata."""
    found = raising_epsilon(node)
    numbers = {
        column_for(k): v for k, v in reversed(list(_scalars(node))) if not isinstance(v, str)
    }
    if _parsed("max_grad_norm", numbers.get("max_grad_norm")):
        found["max_grad_norm"] = numbers["max_grad_norm"]
    # Without the batch's size, it is not known that each microbatch held one record.
    microbatches = found.pop("num_microbatches", None)
    if microbatches and not numbers.get("batch_size", float("inf")) <= microbatches:
        found["microbatch_size"] = max(2, found.get("microbatch_size", 2))
    return found


def resumed_from(node: Any) -> str | None:
    named = (v for k, v in _scalars(node) if column_for(k) == "parent" or key_of(k) in _RESUMED)
    return next((str(v) for v in named if v and str(v).lower() not in ("none", "false")), None)


def counter(node: Any, *names: str) -> float:
    found = (v for k, v in _scalars(node) if key_of(k) in names and type(v) in (int, float))
    return max((min(value, 1e12) for value in found if value > 0), default=0)


def optimizer_cells(extras: Mapping[Any, Any]) -> dict[str, str]:
    states = (
        m["param_groups"] for m in mappings(extras) if isinstance(m.get("param_groups"), list)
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
    scheduled = values("initial_lr") or any(
        ("lr_sched" in str(k) or "clip_sched" in str(k)) and extras[k] for k in extras
    )
    if scheduled or len(rates) != 1 or not min(rates) > 0:
        cells["lr_schedule"] = "varies"
    else:
        cells["learning_rate"] = repr(rates.pop())
    return cells
