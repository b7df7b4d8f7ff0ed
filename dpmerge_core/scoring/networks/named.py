"""timm and Hugging Face classifiers by name. Files come from this machine's cache alone."""

import json
import re
import shlex
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dpmerge_core.common.display import quoted
from dpmerge_core.scoring import Unscorable
from dpmerge_core.scoring.networks import Network, Shapes, modules

_NAME = re.compile(r"(?:(timm)[:/]|(hf|huggingface):)\s*(\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?)", re.I)
# No layer has this size by chance, so it shows which tensor holds the classes.
_PROBE = 7919


def infer(architecture: str, shapes: Shapes) -> Network | None:
    """None unless the name is 'timm:NAME' or 'hf:NAME'."""
    if not (match := _NAME.fullmatch(architecture)):
        return None
    try:
        return (_timm if match[1] else _hugging_face)(match[3], shapes)
    except Unscorable:
        raise
    except Exception as error:
        raise Unscorable(f"{architecture} cannot be built ({quoted(error)}).") from None


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except (ImportError, RuntimeError) as error:
        command = shlex.join([sys.executable, "-m", "pip", "install", name])
        raise Unscorable(
            f"it needs {name}, which does not import ({error}).", (), command
        ) from None


def _cached(repo: str, *files: str) -> Path:
    """The folder that holds one of `files`. Looking in the cache makes no request."""
    from huggingface_hub import try_to_load_from_cache

    for file in files:
        if isinstance(path := try_to_load_from_cache(repo, file), str):
            return Path(path).parent
    command = [str(Path(sys.executable).with_name("hf")), "download", repo]
    for suffix in ("json", "txt", "model", "safetensors"):
        command += ["--include", f"*.{suffix}"]
    raise Unscorable(
        f"{files[0]} of {repo} is not on this machine, and dpmerge downloads nothing by itself.",
        command=shlex.join(command),
    )


def _size(build: Callable[[int], nn.Module], shapes: Shapes) -> int | None:
    """The value of `build`'s argument that gives the checkpoint's shapes."""
    with torch.device("meta"):
        probed = build(_PROBE).state_dict()
    for key, tensor in probed.items():
        for theirs in (k for k in shapes if _PROBE in tensor.shape and f".{k}".endswith(f".{key}")):
            return shapes[theirs][tensor.shape.index(_PROBE)]
    return None


def _is_partial(module: nn.Module, shapes: Shapes) -> bool:
    """A head or adapters, saved without their frozen base."""
    return len(shapes) < len(list(module.parameters()))


def _timm(name: str, shapes: Shapes) -> Network:
    timm = _library("timm")
    # create_model would take some other names for a request to the hub.
    if not timm.is_model(name):
        raise Unscorable(f"timm has no model named {quoted(name)}.", ("architecture",))
    classes = _size(lambda n: timm.create_model(name, num_classes=n), shapes)
    channels = _size(lambda n: timm.create_model(name, in_chans=n), shapes) or 3
    options = {"num_classes": classes, "in_chans": channels}
    module, preloaded = timm.create_model(name, **options), []
    if _is_partial(module, shapes):
        repo = module.pretrained_cfg.get("hf_hub_id") or f"timm/{name}"
        file = _cached(repo, "model.safetensors") / "model.safetensors"
        overlay = {"file": str(file), "source": "file"}
        module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
        head = module.pretrained_cfg["classifier"]
        preloaded = [key for key in module.state_dict() if not key.startswith(head)]
    else:
        module = modules.with_group_norm(module, shapes)
    return modules.network(module, shapes, f"timm's {name}", preloaded=preloaded, channels=channels)


def _hugging_face(name: str, shapes: Shapes) -> Network:
    transformers = _library("transformers")
    folder = _cached(name, "config.json")
    local = {"local_files_only": True, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(folder, **local)
    images = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    auto = getattr(transformers, f"AutoModelFor{'Image' if images else 'Sequence'}Classification")
    names = [config.id2label[at] for at in range(config.num_labels)]

    def build(classes: int) -> nn.Module:
        config.num_labels = classes
        return auto.from_config(config, trust_remote_code=False)

    module, preloaded = build(_size(build, shapes) or len(names)), []
    if _is_partial(module, shapes):
        _cached(name, "model.safetensors", "model.safetensors.index.json")
        module, report = auto.from_pretrained(
            folder, config=config, use_safetensors=True, ignore_mismatched_sizes=True,
            output_loading_info=True, **local,
        )  # fmt: skip
        random = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
        preloaded = [key for key in module.state_dict() if key not in random]
    else:
        module = modules.with_group_norm(module, shapes)
    facts: dict[str, Any] = {"preloaded": preloaded}
    if len(names) == config.num_labels and names[0] != "LABEL_0":
        facts["classes"] = json.dumps(names)
    if not images:
        facts |= _text_inputs(transformers, name, module, local)
    return modules.network(module, shapes, f"Hugging Face's {name}", **facts)


def _text_inputs(
    transformers: Any, name: str, module: Any, local: dict[str, bool]
) -> dict[str, Any]:
    config = module.config
    tokenizers: list[Any] = []
    if config.pad_token_id is None:
        config.pad_token_id = config.eos_token_id

    def tokenize(texts: list[str]) -> torch.Tensor:
        if not tokenizers:
            folder = _cached(name, "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
            tokenizers.append(transformers.AutoTokenizer.from_pretrained(folder, **local))
        longest = min(
            tokenizers[0].model_max_length, getattr(config, "max_position_embeddings", 512)
        )
        rows = tokenizers[0](texts, truncation=True, max_length=longest)["input_ids"]
        return nn.utils.rnn.pad_sequence(
            [torch.tensor(row, dtype=torch.long) for row in rows], True, config.pad_token_id
        )

    return {
        "tokenize": tokenize,
        "takes_ids": True,
        "arguments": lambda x: {"input_ids": x, "attention_mask": x != config.pad_token_id},
    }
