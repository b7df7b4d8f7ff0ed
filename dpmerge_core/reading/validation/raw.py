"""A validation table's cells as pandas would hand them to the user's own preprocessing."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dpmerge_core.reading import text
from dpmerge_core.reading.validation import table

# What pandas.read_csv takes for a gap.
_GAPS = frozenset({
    "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN", "<NA>",
    "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null",
})  # fmt: skip


def read_raw_table(
    path: Path, label: str | None, categories: Collection[str]
) -> tuple[pd.DataFrame, NDArray[Any], str]:
    """Every column but the label, the labels, and the label's column.

    Text is spelt as in `categories` where it differs only in letter case or padding.
    """
    found = table.read_labelled(path, label, typed=True)
    spelt = {_folded(one): one for one in categories}
    columns = {}
    for name in found.headings:
        if name == found.label:
            continue
        column = found.frame.get(name, pd.Series(np.nan, found.frame.index))
        if pd.api.types.is_string_dtype(column.dtype):
            column = _cells(column, found.mark, path, categories, spelt)
        columns[name] = column
    frame = pd.DataFrame(columns, index=found.frame.index).reset_index(drop=True)
    return frame, found.labels, found.label


def _folded(category: str) -> str:
    return category.strip().casefold()


def _cells(
    column: pd.Series, mark: str | None, path: Path, known: Collection[str], spelt: dict[str, str]
) -> pd.Series:
    try:
        codes, values = pd.factorize(column)
    except TypeError:
        return column  # Parquet's lists
    typed = path.suffix.lower() in table.PARQUET

    def cell(value: Any) -> Any:
        if not isinstance(value, str) or value in known:
            return value
        word = value if typed else text.tidy(value)
        gap = not typed and (not word or word in _GAPS)
        return spelt.get(_folded(word), np.nan if gap else word)

    cells = [cell(value) for value in values]
    filled = [one for one in cells if not pd.isna(one)]
    if not typed and all(one not in known and table.is_number(one) for one in filled):
        cells = [one if pd.isna(one) else table.number(one, mark, column, path) for one in cells]
    return pd.Series(np.array([*cells, np.nan], dtype=object)[codes], column.index).infer_objects()
