"""Writes an export's weight files."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpmerge_core import storage
from dpmerge_core.models import lora
from dpmerge_core.portfolio import companions
from dpmerge_core.portfolio.values import Model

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


def write_weights(
    folder: Path, models: Sequence[Model], weights: Sequence[float]
) -> tuple[dict[str, str], str]:
    """Returns each file's hash, and the weights' fingerprint."""
    import torch
    from safetensors.torch import save_file

    from dpmerge_core.models import averaging
    from dpmerge_core.portfolio.checkpoint import fingerprint_in_memory

    folder.mkdir()
    # Fresh tensors: a view would carry the rest of its storage into the file.
    tensors = averaging.average(models, weights)
    torch.save(tensors, folder / "model.pt")
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    shutil.copymode(folder / "model.pt", folder / "model.safetensors")
    if config := _adapter_config(models, {key: tuple(t.shape) for key, t in tensors.items()}):
        shutil.copyfile(folder / "model.safetensors", folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    hashes = {path.name: storage.sha256(path) for path in sorted(folder.iterdir())}
    return hashes, fingerprint_in_memory(folder / "model.pt", tensors)


def _adapter_config(models: Sequence[Model], shapes: lora.Shapes) -> dict[str, Any] | None:
    """What peft needs to load adapters that ship without their base. Allowed fields only."""
    first = models[0]
    held = {lora.plain_name(key) for key in shapes}
    layers = {
        lora.plain_name(key).partition(".lora_")[0]: shape[0]
        for key, shape in shapes.items()
        if lora.is_factor(key) and "_A" in key
    }
    if all(f"{layer}.weight" in held for layer in layers) or "lora_alpha" not in first.fields:
        return None
    assert first.file
    given, rank, alone = (
        companions.adapter_config(first.file),
        max(layers.values()),
        len(models) == 1,
    )
    base = re.fullmatch(r"hf:(\w[\w.-]*(/\w[\w.-]*)?)", first.fields.get("architecture", ""))
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": base and base[1],
        "target_modules": sorted(layers),
        **{key: given[key] for key in _KEPT_SETTINGS if key in given},
        "r": rank,
        "rank_pattern": {layer: own for layer, own in layers.items() if own != rank},
        "lora_alpha": first.fields["lora_alpha"] if alone else rank,
        "use_rslora": alone and first.fields.get("use_rslora", False),
        "fan_in_fan_out": first.fields.get("fan_in_fan_out", False),
    }
