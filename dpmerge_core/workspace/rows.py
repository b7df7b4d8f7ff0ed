"""Matches uploaded rows with the rows and files that a workspace has."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from dpmerge_core.formats.rows import Row
from dpmerge_core.reading import folders
from dpmerge_core.reading.directory import folded


def _linked(rows: Sequence[Row], files: Sequence[str]) -> list[Row]:
    """Browsers upload files without their folders, so 'runs/a.pt' may be the stored 'a.pt'."""

    def leaf(name: str) -> str:
        return PurePosixPath(folded(name)).name

    cells = Counter(leaf(row.cells["file"]) for row in rows if "file" in row.cells)
    stored, by_leaf = set(map(folded, files)), defaultdict(list)
    for file in files:
        by_leaf[leaf(file)].append(file)
    linked = []
    for row in rows:
        name = row.cells.get("file")
        if name and folded(name) not in stored:
            matches = by_leaf[leaf(name)]
            if len(matches) == 1 and cells[leaf(name)] == 1:
                row = replace(row, cells={**row.cells, "file": matches[0]})
        linked.append(row)
    return folders.attach_by_name(linked, files)


def merged(
    old: Sequence[Row], incoming: Sequence[Row], files: Sequence[str], fresh: Sequence[str]
) -> list[Row]:
    """An incoming row replaces the one with its file or name. A checkpoint with no row gets one."""

    def keys(row: Row) -> set[tuple[str, str]]:
        return {(key, folded(row.cells[key])) for key in ("name", "file") if key in row.cells}

    incoming = _linked(incoming, files)
    replaced = {key for row in incoming for key in keys(row)}
    rows = _linked([*(row for row in old if not keys(row) & replaced), *incoming], fresh)
    listed = {key for row in rows for key in keys(row)}
    return rows + [
        Row(file, {"file": file})
        for file in dict.fromkeys(fresh)
        if ("file", folded(file)) not in listed
    ]
