"""Validation data: inputs and labels, from a table or from arrays."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpmerge_core.messages import InputError, listing
from dpmerge_core.portfolio import limits, tables

_ARRAY_NAMES = (
    ("x", "y"), ("x_val", "y_val"), ("x_valid", "y_valid"), ("x_test", "y_test"),
    ("features", "labels"), ("images", "labels"), ("inputs", "targets"), ("data", "target"),
    ("data", "targets"), ("data", "labels"), ("arr_0", "arr_1"),
)  # fmt: skip


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    file: Path
    x: NDArray[Any]
    labels: NDArray[Any]  # numbers, or text
    public: bool = False
    label_column: str | None = None
    features: tuple[str, ...] = ()
    # Columns that are neither the label nor inputs: ids and text.
    others: dict[str, NDArray[Any]] = field(default_factory=dict)


def load_validation(
    path: str | os.PathLike[str], *, label: str | None = None, public: bool = False
) -> Validation:
    """Reads a table with a label column, or an .npz with x and y."""
    path = Path(path)
    suffix = path.suffix.lower()
    try:
        path.stat()
        if suffix == ".npz":
            found = Validation(path, *_from_npz(path), public)
        elif suffix in tables.TEXT + tables.EXCEL:
            from dpmerge_core.portfolio.validation_table import read_validation_table

            x, labels, column, features, others = read_validation_table(path, label)
            found = Validation(path, x, labels, public, column, features, others)
        else:
            raise InputError(
                f"{path.name}: validation data must be CSV, TSV, Excel (.xlsx) or .npz. "
                "Save it as one of those."
            )
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}. Check the path.") from None
    _check(found)
    return found


def _from_npz(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    try:
        limits.check_archive(path)
        with np.load(path, allow_pickle=False) as arrays:
            return pick_arrays(arrays, path)
    except InputError:
        raise
    except Exception:
        raise InputError(
            f"{path.name}: this is not a whole .npz of plain arrays. "
            "Save it with numpy.savez(path, x=inputs, y=labels)."
        ) from None


def pick_arrays(arrays: Any, path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    names = {str(name).lower(): name for name in arrays}
    for x_name, y_name in _ARRAY_NAMES:
        if x_name in names and y_name in names:
            x, y = np.asarray(arrays[names[x_name]]), np.asarray(arrays[names[y_name]])
            if (
                y.ndim == 2
                and y.shape[1] > 1
                and np.isin(y, (0, 1)).all()
                and (y.sum(1) == 1).all()
            ):
                y = y.argmax(axis=1)
            y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
            return x[:, None] if x.ndim == 1 else x, y.astype(str) if y.dtype.kind == "S" else y
    raise InputError(
        f"{path.name}: it holds {listing(arrays) or 'nothing'}, but validation data needs "
        "x (the inputs) and y (the labels). Save the arrays under those names."
    )


def _check(data: Validation) -> None:
    name, x, labels = data.file.name, data.x, data.labels
    if x.ndim < 2 or labels.ndim != 1 or len(x) != len(labels):
        raise InputError(
            f"{name}: the inputs have shape {x.shape} and the labels {labels.shape}. "
            "Give one row of inputs and one label for each example."
        )
    if not x.size:
        raise InputError(f"{name}: it has no rows of numeric inputs. Add the validation examples.")
    if len(x) > limits.VALIDATION_ROWS:
        raise InputError(f"{name}: it has over {limits.VALIDATION_ROWS:,} rows. Use a sample.")
    if x.dtype.kind not in "fiub" or labels.dtype.kind not in "fiubU":
        raise InputError(
            f"{name}: inputs must be numbers, and labels numbers or text. Convert them."
        )
    for what, values in (("an input", x), ("the label", labels)):
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            row = int(np.argmin(finite.reshape(len(values), -1).all(axis=1)))
            raise InputError(
                f"{name}: in example {row + 1}, {what} is NaN or infinite. Fill it in as your "
                "training did, or drop the example."
            )
