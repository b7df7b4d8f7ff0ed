"""Writes an export's weight files."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpmerge_core.common import storage
from dpmerge_core.merging.outcomes import Outcome
from dpmerge_core.portfolio.model import Model
from dpmerge_core.reading.checkpoints import adapter_settings
from dpmerge_core.scoring import lora

if TYPE_CHECKING:
    from dpmerge_core.reading.checkpoints.tensors import Tensors

WEIGHT_FILES = ("model.safetensors", "model.pt")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json")
_KEPT_SETTINGS = (
    "target_modules",
    "modules_to_save",
    "task_type",
    "bias",
    "layers_to_transform",
    "layers_pattern",
)


def merged(outcome: Outcome) -> "Tensors":
    """Fresh tensors: a view would carry the rest of its storage into the file."""
    from dpmerge_core.scoring import averaging

    return averaging.average(*outcome)


def fingerprint(tensors: "Tensors") -> str:
    from dpmerge_core.reading.checkpoints.checkpoint import fingerprint_in_memory

    return fingerprint_in_memory(Path("the average"), tensors)


def write(folder: Path, outcome: Outcome, tensors: "Tensors") -> dict[str, str]:
    """Returns each file's hash. Raises OSError where the disk fails."""
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    folder.mkdir()
    try:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        torch.save(tensors, folder / "model.pt")
    except (SafetensorError, RuntimeError) as error:
        raise OSError(None, f"the disk may be full: {str(error).splitlines()[0]}") from None
    shutil.copymode(folder / "model.pt", folder / "model.safetensors")
    if config := _adapter_config(outcome.models, {k: tuple(t.shape) for k, t in tensors.items()}):
        shutil.copyfile(folder / "model.safetensors", folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return {path.name: storage.sha256(path) for path in sorted(folder.iterdir())}


def _adapter_config(models: Sequence[Model], shapes: lora.Shapes) -> dict[str, Any] | None:
    """What peft needs to load adapters that ship without their base. Allowed training only."""
    first = models[0]
    held = {lora.plain_name(key) for key in shapes}
    layers = {
        lora.plain_name(key).partition(".lora_")[0]: shape[0]
        for key, shape in shapes.items()
        if lora.is_factor(key) and "_A" in key
    }
    if all(f"{layer}.weight" in held for layer in layers) or first.training.lora_alpha is None:
        return None
    assert first.file
    given, rank, alone = (
        adapter_settings.adapter_config(first.file),
        max(layers.values()),
        len(models) == 1,
    )
    base = re.fullmatch(r"hf:(\w[\w.-]*(/\w[\w.-]*)?)", (first.training.architecture or ""))
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": base and base[1],
        "target_modules": sorted(layers),
        **{key: given[key] for key in _KEPT_SETTINGS if key in given},
        "r": rank,
        "rank_pattern": {layer: own for layer, own in layers.items() if own != rank},
        "lora_alpha": first.training.lora_alpha if alone else rank,
        "use_rslora": alone and (first.training.use_rslora or False),
        "fan_in_fan_out": (first.training.fan_in_fan_out or False),
    }
