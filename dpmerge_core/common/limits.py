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
VALIDATION_ROWS = 2_000_000
VALIDATION_VALUES = 2**30
SUBGROUPS = 100
INPUT_NAMES = 100_000
PIPELINE_BYTES = 256 * 2**20
IMAGE_BYTES = 4 * 2**30
IMAGE_PIXELS = 64_000_000
EXPANDED_BYTES = 16 * 2**30
ARCHIVE_MEMBERS = 200_000


def check_size(path: Path, most: int, what: str) -> None:
    if path.stat().st_size > most:
        raise InputError(f"{path.name}: {what} can be {most >> 20:,} MB at most. Is this one?")


def check_archive(path: Path, most: int = EXPANDED_BYTES) -> None:
    """Zips, and the formats built on them (.pt, .npz, .xlsx), state their expanded size."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if len(members) > ARCHIVE_MEMBERS or sum(m.file_size for m in members) > most:
        raise InputError(
            f"{path.name}: it expands to over {most >> 20:,} MB or {ARCHIVE_MEMBERS:,} files, "
            "which is the limit. Split it, or leave out what is not needed."
        )
