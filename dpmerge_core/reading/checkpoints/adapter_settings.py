"""peft's adapter_config.json."""

from pathlib import Path
from typing import Any

from dpmerge_core.common.errors import InputError
from dpmerge_core.formats.rows import Row
from dpmerge_core.reading.tables import runs_table


def adapter_config_path(file: Path) -> Path | None:
    """Where peft would keep the settings of these adapters."""
    if not file.name.startswith("adapter_model"):
        return None
    return file.with_name(f"{file.stem.replace('model', 'config', 1)}.json")


def adapter_config(file: Path) -> dict[str, Any]:
    path = adapter_config_path(file)
    if path is None or not path.is_file():
        return {}
    found = runs_table.read_json(path)
    if not isinstance(found, dict):
        raise InputError(f"{path.name}: it must be one JSON object. Save the adapters again.")
    return found


def rows_for(file: Path) -> list[Row]:
    rows = []
    if config := adapter_config(file):
        keys = ["use_rslora", "fan_in_fan_out"]
        # One alpha cannot stand for a pattern of them.
        keys += [] if config.get("alpha_pattern") else ["lora_alpha"]
        pairs = [(key, config.get(key)) for key in keys]
        if base := config.get("base_model_name_or_path"):
            pairs.append(("architecture", f"hf:{base}"))
        rows.append(runs_table.read_pairs("adapter_config.json", pairs)[0])
    return rows
