"""The JSON files that belong to a checkpoint: its sidecar, and peft's adapter_config.json."""

from collections.abc import Sequence
from pathlib import Path

from dpmerge_core.common import limits
from dpmerge_core.common.display import listing
from dpmerge_core.common.errors import InputError, Notice
from dpmerge_core.formats.rows import Row
from dpmerge_core.reading import directory
from dpmerge_core.reading.checkpoints import adapter_settings, shards
from dpmerge_core.reading.settings import saved
from dpmerge_core.reading.tables import runs_table

_SETTINGS_FILES = ("config", "args", "hparams", "params", "settings", "training_args")


def sidecar_of(file: Path) -> Path | None:
    names = [shards.whole_name(file), *shards.listed(file)]
    wanted = (f"{name}.json" for one in names for name in (one.stem, one.name))
    found = directory.named(file.parent, *wanted)
    if len(found) > 1:
        raise InputError(
            f"{file.name}: it has two sidecars, {listing(p.name for p in found)}. Keep one."
        )
    return found[0] if found else None


def rows_beside(file: Path) -> tuple[list[Row], list[Notice]]:
    rows: list[Row] = []
    notices: list[Notice] = []
    if sidecar := sidecar_of(file):
        row, notices = runs_table.read_sidecar(sidecar)
        rows.append(row)
    rows += adapter_settings.rows_for(file)
    return rows, notices


def unused_settings(files: Sequence[Path]) -> list[Notice]:
    """A script's own settings file is no sidecar, but it may say what would raise ε."""
    notices = []
    for path in files:
        named = path.suffix.lower() == ".json" and path.stem.lower() in _SETTINGS_FILES
        if not named or path.stat().st_size > limits.METADATA_BYTES:
            continue
        try:
            found = saved.read_saved("", saved.saved_settings(runs_table.read_json(path))).cells
        except InputError:
            continue
        if keys := [key for key, value in found.items() if value not in ("1", "True")]:
            message = (
                f"{path.name} sets {listing(keys)}, which can raise ε, but it is no sidecar and "
                "was not used. Copy that into the runs table, or name the file after its "
                "checkpoint."
            )
            notices.append(Notice("unused_settings", message))
    return notices
