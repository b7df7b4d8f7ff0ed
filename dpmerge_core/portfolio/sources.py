"""Finds a portfolio in a runs table, a folder or a zip."""

import atexit
import os
import shutil
import tempfile
import unicodedata
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from dpmerge_core.messages import InputError, Notice, listing
from dpmerge_core.portfolio import archive, build, limits, tables
from dpmerge_core.portfolio.columns import Row
from dpmerge_core.portfolio.values import Portfolio

CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors", ".npz")
_VALIDATION_STEMS = ("validation", "valid", "val")
_VALIDATION_SUFFIXES = (*tables.TEXT, *tables.EXCEL, ".npz", ".parquet", ".pt", ".zip")


@dataclass
class Contents:
    """A folder's files, sorted by what they are."""

    checkpoints: list[Path] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)


def load_portfolio(path: str | os.PathLike[str]) -> Portfolio:
    """Reads a runs table, a folder, a zip or one checkpoint. Every model must have an ε."""
    path = Path(path)
    try:
        base, rows, notices = discover(path)
        draft = build.build(rows, lambda name: locate(base, name, path), notices)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}. Check the path.") from None
    if draft.problems:
        raise InputError("\n".join(dict.fromkeys(draft.problems.values())))
    return replace(draft.portfolio, source=path, folder=base)


def discover(path: Path) -> tuple[Path, list[Row], list[Notice]]:
    """The folder that `file` cells are relative to, and the rows."""
    path.stat()
    if path.suffix.lower() == ".zip" and path.is_file():
        folder = Path(tempfile.mkdtemp(prefix="dpmerge-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        archive.unpack(path, folder)
        return _in_folder(folder, path.name)
    if path.is_dir():
        return _in_folder(path, str(path))
    if path.suffix.lower() in CHECKPOINTS:
        return path.parent, [Row(path.name, {"file": path.name})], []
    return path.parent, *tables.read_runs_table(path)


def _in_folder(folder: Path, label: str) -> tuple[Path, list[Row], list[Notice]]:
    contents = survey(folder)
    table = choose_table(contents.tables, label)
    if table is None and not contents.checkpoints:
        raise InputError(
            f"{label}: found no runs table and no checkpoint ({', '.join(CHECKPOINTS)}) in it. "
            "`dpmerge demo DIR` writes an example."
        )
    base = table.parent if table else folder
    files = [Path(os.path.relpath(file, base)).as_posix() for file in contents.checkpoints]
    if table is None:
        return base, [Row(file, {"file": file}) for file in files], []
    rows, notices = tables.read_runs_table(table)
    rows = attach_by_name(rows, files)
    listed = {locate(base, row.cells["file"], folder) for row in rows if "file" in row.cells}
    if unlisted := [file for file in files if base / file not in listed]:
        message = (
            f"{table.name} does not list {listing(unlisted)}, so no figure counts them, "
            "not even all-in. Add a row for each that was trained on this data."
        )
        notices.append(Notice("unlisted_files", message))
    return base, rows, notices


def survey(folder: Path) -> Contents:
    contents = Contents()
    for seen, path in enumerate(folder.rglob("*")):
        if seen > limits.ARCHIVE_MEMBERS:
            raise InputError(
                f"{folder}: it holds over {limits.ARCHIVE_MEMBERS:,} files. Name the runs table."
            )
        if not path.is_file() or archive.is_litter(path.relative_to(folder).parts):
            continue
        if is_validation(path):
            contents.validation.append(path)
        elif path.suffix.lower() in CHECKPOINTS:
            contents.checkpoints.append(path)
        elif _is_table(path):
            contents.tables.append(path)
        else:
            contents.others.append(path)
    for paths in vars(contents).values():
        paths.sort()
    return contents


def _is_table(path: Path) -> bool:
    """A damaged or oddly saved 'runs' file must be reported, never passed over."""
    if path.stem.lower() == "runs" and path.suffix.lower() != ".zip":
        return True
    return tables.is_runs_table(path)


def is_validation(path: Path) -> bool:
    suffix = path.suffix.lower()
    if path.stem.lower() in _VALIDATION_STEMS and suffix in _VALIDATION_SUFFIXES:
        return True
    if suffix != ".npz" or not zipfile.is_zipfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as arrays:
            return any(name.lower() in ("y.npy", "y_test.npy") for name in arrays.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return False


def choose_table(found: Sequence[Path], label: str) -> Path | None:
    named = [path for path in found if path.stem.lower() == "runs"] or found
    if len(named) > 1:
        names = listing("/".join(path.parts[-2:]) for path in named)
        raise InputError(f"{label}: it holds several runs tables, {names}. Give just one.")
    return named[0] if named else None


def validation_beside(portfolio: Portfolio) -> Path | None:
    if portfolio.folder is None or not any(model.file for model in portfolio.models):
        return None
    return validation_in(portfolio.folder)


def validation_in(folder: Path) -> Path | None:
    found = [
        path for path in sorted(folder.iterdir())
        if path.stem.lower() in _VALIDATION_STEMS and path.suffix.lower() in _VALIDATION_SUFFIXES
    ]  # fmt: skip
    return found[0] if found else None


def folded(name: str) -> str:
    """A path as Windows and macOS compare it."""
    return (
        PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/")).as_posix().casefold()
    )


def attach_by_name(rows: Sequence[Row], files: Sequence[str]) -> list[Row]:
    """Gives a row with no `file` the one unclaimed checkpoint that has its name."""
    taken = {folded(row.cells["file"]) for row in rows if "file" in row.cells}
    attached = []
    for row in rows:
        name = folded(row.cells["name"]) if "name" in row.cells else None
        matches = [
            file for file in files
            if folded(file) not in taken
            and name in (PurePosixPath(folded(file)).stem, PurePosixPath(folded(file)).name)
        ]  # fmt: skip
        if "file" not in row.cells and len(matches) == 1:
            row = replace(row, cells={**row.cells, "file": matches[0]})
        attached.append(row)
    return attached


def locate(base: Path, name: str, source: Path) -> Path | None:
    """A `file` cell's file. A table on the user's own disk may point anywhere; one in a zip not."""
    if "\0" in name or len(name) > 1000:
        return None
    if source.suffix.lower() == ".zip" and archive.safe_path(name) is None:
        return None
    path = base
    for part in Path(name.replace("\\", "/")).parts:
        if not os.path.exists(path / part) and path.is_dir():
            alike = [p.name for p in path.iterdir() if folded(p.name) == folded(part)]
            part = alike[0] if len(alike) == 1 else part
        path = path / part
    return path if os.path.isfile(path) else None
