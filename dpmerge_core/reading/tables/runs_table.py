"""Reads runs tables (CSV, Excel) and sidecars (JSON) into rows of text."""

import csv
import difflib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from dpmerge_core.common import limits
from dpmerge_core.common.display import listing, quoted
from dpmerge_core.common.errors import InputError, Notice
from dpmerge_core.formats.rows import Row
from dpmerge_core.reading import text
from dpmerge_core.reading.tables import excel
from dpmerge_core.reading.tables.columns import COLUMNS, Number, column_for
from dpmerge_core.reading.tables.excel import Lines

EXCEL = (".xlsx", ".xlsm")
TEXT = (".csv", ".tsv", ".txt")
_HEADER_WITHIN = 30
# Here 'none' or 'NA' can be a real name.
_FREE_TEXT = ("name", "run_id", "dataset")


def read_runs_table(path: Path) -> tuple[list[Row], list[Notice]]:
    limits.check_size(path, limits.METADATA_BYTES, "a runs table")
    lines = max(_readings(path, limits.TABLE_ROWS), key=lambda x: _header(x)[0], default=[])
    known, at = _header(lines)
    if not known:
        raise InputError(
            f"{path.name}: found no header row. A runs table needs one with columns such as "
            "name, file, noise_multiplier, sample_rate and steps."
        )
    headings = [_as_text(cell) for cell in lines[at][1]]
    body = [(n, cells) for n, cells in lines[at + 1 :] if not _is_aside(cells, lines[at][1])]
    if len(body) > 1 and _is_total(body[-1][1], headings):
        body.pop()
    if not body:
        raise InputError(f"{path.name}: there is no row under the header. Add one for each model.")
    if len(body) > limits.MODELS:
        raise InputError(
            f"{path.name}: it has over {limits.MODELS} models. Keep that many at most."
        )
    for number, cells in body:
        if any(_as_text(cell) for cell in cells[len(headings) :]):
            raise InputError(
                f"{path.name}, line {number}: it has more cells than the header. If numbers have "
                "decimal commas, put them in quotes or separate the columns with semicolons."
            )
    records = [list(zip(headings, cells, strict=False)) for _, cells in body]
    mark = _decimal_mark(pair for record in records for pair in record)
    rows = [
        _row(f"{path.name}, line {number}", record, mark)
        for (number, _), record in zip(body, records, strict=True)
    ]
    filled = (h or "(no heading)" for record in records for h, cell in record if _as_text(cell))
    return rows, ignored_columns(path.name, filled)


def is_runs_table(path: Path) -> bool:
    """Tells a runs table from validation data by its header."""
    if path.suffix.lower() not in EXCEL + TEXT or path.stat().st_size > limits.METADATA_BYTES:
        return False
    for lines in _readings(path, _HEADER_WITHIN):
        known, at = _header(lines)
        names = {column_for(_as_text(cell)) for cell in lines[at][1]} if known else set()
        telling = names & {"file", "noise_multiplier", "epsilon", "rho", "history", "sample_rate"}
        if telling and known >= min(3, len(lines[at][1]) / 2):
            return True
    return False


def read_json(path: Path, objects: Callable[[Any], Any] = dict) -> Any:
    limits.check_size(path, limits.METADATA_BYTES, "a JSON file")
    try:
        return json.loads(text.decode(path.read_bytes(), path), object_pairs_hook=objects)
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path.name}: this is not valid JSON ({reason}). Correct it.") from None


def read_sidecar(path: Path) -> tuple[Row, list[Notice]]:
    found = read_json(path, _Pairs)
    if isinstance(found, list) and len(found) == 1:
        found = found[0]
    if not isinstance(found, _Pairs):
        raise InputError(
            f'{path.name}: a sidecar is one JSON object, such as {{"noise_multiplier": 1.5}}.'
        )
    return read_pairs(path.name, list(_flatten(found, path, 0)))


def read_pairs(origin: str, pairs: Sequence[tuple[str, Any]]) -> tuple[Row, list[Notice]]:
    filled = (key for key, value in pairs if value is not None)
    return _row(origin, pairs, _decimal_mark(pairs)), ignored_columns(origin, filled)


def ignored_columns(origin: str, headings: Iterable[str]) -> list[Notice]:
    unknown = {}
    for heading in headings:
        if heading not in unknown and not column_for(heading):
            near = difflib.get_close_matches(heading.lower()[:60], COLUMNS, 1, 0.75)
            unknown[heading] = quoted(heading) + (f" (did you mean {near[0]}?)" if near else "")
    if not unknown:
        return []
    names = sorted(unknown.values(), key=lambda name: "did you mean" not in name)
    message = f"{origin}: ignored {listing(names, 40)}. If one of them affects ε, rename it."
    return [Notice("ignored_columns", message)]


class _Pairs(tuple[tuple[str, Any], ...]):
    """A JSON object that keeps repeated keys, so that one cannot hide another."""


def _flatten(pairs: _Pairs, path: Path, depth: int) -> Iterable[tuple[str, Any]]:
    """Scripts often group their settings: {"privacy": {"sigma": …}, "training": {…}}."""
    if depth > limits.NESTING:
        raise InputError(f"{path.name}: it nests over {limits.NESTING} deep. Flatten it.")
    for key, value in pairs:
        if not isinstance(value, _Pairs):
            yield key, value
            continue
        column = column_for(key)
        if column == "parent":
            raise InputError(f"{path.name}: {key} must be the parent's name, not an object.")
        if column and column != "name" and not any(k in ("name", "type") for k, _ in value):
            yield key, "(an object)" if column in ("lr_schedule", "federated") else None
        for inner, item in _flatten(value, path, depth + 1):
            if inner not in ("name", "type"):
                # Adam's eps is no privacy claim.
                hidden = column == "optimizer" and column_for(inner) in ("epsilon", "rho")
                yield (f"{key}.{inner}" if hidden else inner), item
            elif column:
                yield key, item


def _readings(path: Path, most: int) -> list[Lines]:
    """The table under each separator, or each of its sheets."""
    if path.suffix.lower() in EXCEL:
        return list(excel.sheets(path, most + 1, limits.METADATA_BYTES * 64).values())
    content = text.decode(path.read_bytes(), path)
    readings: list[Lines] = []
    for separator in text.SEPARATORS:
        try:
            readings.append(list(islice(text.split_rows(content, separator), most + 1)))
        except csv.Error:
            continue
    return readings


def _header(lines: Lines) -> tuple[int, int]:
    """How many known columns the likeliest header row has, and where it is."""
    scores = [
        (len({column_for(_as_text(cell)) for cell in cells} - {None}), -at)
        for at, (_, cells) in enumerate(lines[:_HEADER_WITHIN])
    ]
    known, at = max(scores, default=(0, 0))
    return known, -at


def _is_aside(cells: list[Any], header: list[Any]) -> bool:
    """A repeated header, a row of units, or a comment or Markdown rule on a line of its own."""
    first, *rest = map(_as_text, cells)
    if cells == header or text.is_decoration([first, *rest]):
        return True
    return not any(rest) and first.startswith("#")


def _is_total(cells: list[Any], headings: list[str]) -> bool:
    """A spreadsheet's sum line. A model of that name would have a file."""
    files = (cell for h, cell in zip(headings, cells, strict=False) if column_for(h) == "file")
    return text.key_of(_as_text(cells[0])) in ("total", "sum") and not any(
        "." in _as_text(cell) for cell in files
    )


def _as_text(value: Any) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e20 else f"{value!r}"
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else text.one_line(str(value).encode(errors="replace").decode())


def _numeric(heading: str) -> Number | None:
    parser = COLUMNS[name][0] if (name := column_for(heading)) else None
    return parser if isinstance(parser, Number) else None


def _decimal_mark(pairs: Iterable[tuple[str, Any]]) -> str | None:
    return text.decimal_mark(v for k, v in pairs if isinstance(v, str) and _numeric(k))


def _row(origin: str, pairs: Iterable[tuple[str, Any]], mark: str | None) -> Row:
    cells: dict[str, str] = {}
    unclipped = False
    for heading, value in pairs:
        name, cell = column_for(heading), _as_text(value)
        unclipped |= name == "max_grad_norm" and cell.lower() == "none"
        if not name or not cell or (cell.lower() in text.BLANKS and name not in _FREE_TEXT):
            continue
        if _numeric(heading) and text.has_multiplier(heading):
            raise InputError(
                f"{origin}: the heading {quoted(heading)} scales its values. Write them out in "
                "full, under a heading without that unit."
            )
        if (number := _numeric(heading)) and isinstance(value, str):
            try:
                cell = _as_text(text.parse_number(cell, mark, whole=number.whole))
            except text.Ambiguous as error:
                raise InputError(f"{origin}: {name} {quoted(cell)} {error}.") from None
            except ValueError:
                pass  # Reported with the model's name when the row is parsed.
        if cells.setdefault(name, cell) != cell and name != "name":
            raise InputError(
                f"{origin}: {name} is given twice, as {quoted(cells[name])} and as {quoted(cell)} "
                f"(under {quoted(heading)}). Keep one."
            )
    # Beside a noise multiplier, 'none' may mean no clipping. Parsing the row then asks.
    if unclipped and cells.get("noise_multiplier", "0") != "0":
        cells["max_grad_norm"] = "none"
    return Row(origin, cells)


def write_runs_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
