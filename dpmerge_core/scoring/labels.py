"""Matches validation labels to a model's outputs."""

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpmerge_core.common.display import listing, quoted
from dpmerge_core.common.errors import InputError
from dpmerge_core.reading.validation.examples import Validation


def truth(
    data: Validation, outputs: int, classes: str | None
) -> tuple[NDArray[Any], list[str], str]:
    """Each row's class, the classes' names in output order, and what was assumed.

    Under regression: each row's value, and no classes.
    """
    wanted = max(outputs, 2)
    values, rows = np.unique(data.labels, return_inverse=True)
    if outputs == 1 and values.dtype.kind != "U" and len(values) > 2 and not classes:
        return data.labels.astype(float), [], "Its one output is taken to predict the label itself."
    found = [value if isinstance(value, str) else f"{float(value):g}" for value in values.tolist()]
    note = ""
    if classes:
        names = _listed(classes)
    elif values.dtype.kind != "U" and set(values.tolist()) <= set(range(wanted)):
        names = [str(index) for index in range(wanted)]
    elif len(found) == wanted:
        names = found
        note = f"Outputs are taken to follow the labels in sorted order: {listing(names)}."
    else:
        raise InputError(
            f"{data.file.name}: its {len(found)} labels ({listing(found)}) do not match a model "
            f"with {wanted} classes. Number them from 0, check the label column, or list the "
            "classes in output order in the runs table's classes column."
        )
    if len(names) != wanted:
        raise InputError(
            f"The classes column lists {len(names)}, but the model has {wanted}. Correct it."
        )
    index = {name.casefold(): at for at, name in enumerate(names)} | {
        n: i for i, n in enumerate(names)
    }
    if unknown := [name for name in found if name not in index and name.casefold() not in index]:
        raise InputError(
            f"{data.file.name}: label {quoted(unknown[0])} is not in the classes column. Add it."
        )
    return np.array([index.get(n, index.get(n.casefold())) for n in found])[rows], names, note


def _listed(classes: str) -> list[str]:
    try:
        parsed: Any = json.loads(classes)
    except (ValueError, RecursionError):
        parsed = None
    return [
        str(name).strip()
        for name in (parsed if isinstance(parsed, list) else re.split(r"[,;|]", classes))
    ]
