"""Reads the cells of an Excel workbook as they look on the screen."""

import re
import warnings
from itertools import islice
from pathlib import Path
from typing import Any

from dpmerge_core.common import limits
from dpmerge_core.common.errors import InputError

# Each row that is not empty, with its number.
Lines = list[tuple[int, list[Any]]]


def sheets(path: Path, most_rows: int, most_bytes: int) -> dict[str, Lines]:
    import openpyxl

    try:
        limits.check_archive(path, most_bytes)
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: _lines(sheet, most_rows) for sheet in book.worksheets}
    except InputError:
        raise
    except Exception:
        raise InputError(
            f"{path.name}: this is not a whole Excel workbook. Save it again as .xlsx or CSV."
        ) from None


def _lines(sheet: Any, most_rows: int) -> Lines:
    # Some writers state a wrong size for the sheet.
    sheet.reset_dimensions()
    rows = enumerate(islice(sheet.iter_rows(values_only=True), 2**20), 1)
    filled = (
        (n, list(row)) for n, row in rows if any(str(c).strip() for c in row if c is not None)
    )
    lines = dict(islice(filled, most_rows))
    # A cell that is merged downwards holds for each of its rows, but is stored in the first alone.
    budget, last = limits.VALIDATION_ROWS, max(lines, default=0)
    for column, top, _, bottom in _merged_ranges(sheet):
        value = lines.get(top, [])[column - 1 : column]
        below = range(top + 1, min(bottom, last) + 1)
        if (budget := budget - len(below)) < 0:
            raise ValueError("the merged ranges overlap")
        for cells in (lines[number] for number in below if value and number in lines):
            cells += [None] * (column - len(cells))
            cells[column - 1] = value[0]
    return list(lines.items())


def _merged_ranges(sheet: Any) -> list[tuple[int, int, int, int]]:
    """openpyxl gives these only where it holds the whole workbook in memory."""
    from openpyxl.utils import range_boundaries

    found: dict[bytes, None] = {}
    tail = b""
    with sheet._get_source() as source:
        while chunk := source.read(2**22):
            found |= dict.fromkeys(re.findall(rb"mergeCell\s+ref=.([A-Z0-9:]+)[\"']", tail + chunk))
            tail = chunk[-64:]
    return [range_boundaries(ref.decode()) for ref in found]
