"""Limits on what users bring. docs/input.md states them."""

import zipfile
from pathlib import Path

from dpmerge_core.common.errors import InputError

MODELS = 1000
GENERATIONS = 200
RUNS = 1024
RECORDS_PER_PERSON = 10_000
PHASES = 100_000
NESTING = 16
METADATA_BYTES = 16 * 2**20
TABLE_ROWS = 10_000
SHEET_ROWS = 2**20
WORKBOOK_BYTES = 2 * 2**30
VALIDATION_ROWS = 2_000_000
VALIDATION_VALUES = 2**30
SUBGROUPS = 100
INPUT_NAMES = 100_000
PIPELINE_BYTES = 256 * 2**20
IMAGE_BYTES = 4 * 2**30
IMAGE_PIXELS = 64_000_000
EXPANDED_BYTES = 16 * 2**30
ARCHIVE_MEMBERS = 200_000
NAME_BYTES = 200


def size_of(count: int) -> str:
    """'16 MB' or '16 GB'."""
    return f"{count / 2**30:g} GB" if count >= 2**30 else f"{count / 2**20:g} MB"


def check_rows(path: Path, rows: int) -> None:
    if rows > VALIDATION_ROWS:
        raise InputError(
            f"{path.name}: it has over {VALIDATION_ROWS:,} rows, which is the limit. Use a sample."
        )


def check_size(path: Path, most: int, what: str) -> None:
    if path.stat().st_size > most:
        raise InputError(f"{path.name}: {what} can be {size_of(most)} at most. Is this one?")


def check_archive(path: Path, most: int | None = None) -> None:
    """Zips, and the formats built on them (.pt, .npz, .xlsx), state their expanded size."""
    most = most or EXPANDED_BYTES
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
    if len(members) > ARCHIVE_MEMBERS or sum(m.file_size for m in members) > most:
        raise InputError(
            f"{path.name}: it expands to over {size_of(most)} or {ARCHIVE_MEMBERS:,} files, "
            "which is the limit. Split it, or leave out what is not needed."
        )
