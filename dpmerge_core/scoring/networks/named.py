"""Networks that the architecture column names: timm's and Hugging Face's."""

import re
from collections.abc import Sequence
from pathlib import Path

from dpmerge_core.common.display import quoted, whole
from dpmerge_core.scoring import Unscorable
from dpmerge_core.scoring.networks import Network, Shapes, hub, huggingface, modules

_NAME = re.compile(r"(?:(timm)[:/]|(hf|huggingface):)\s*(\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?)", re.I)


def on_hugging_face(architecture: str) -> str | None:
    match = _NAME.fullmatch(architecture)
    return match[3] if match and match[2] else None


def infer(architecture: str, shapes: Shapes, folders: Sequence[Path]) -> Network | None:
    """None unless the name is 'timm:NAME' or 'hf:NAME'."""
    if name := on_hugging_face(architecture):
        return huggingface.infer(name, shapes, folders)
    if not (match := _NAME.fullmatch(architecture)):
        return None
    try:
        return _timm(match[3], shapes)
    except Unscorable:
        raise
    except Exception as error:
        raise Unscorable(f"{architecture} cannot be built ({whole(error)}).") from None


def _timm(name: str, shapes: Shapes) -> Network:
    timm = hub.library("timm")
    # create_model would take some other names for a request to the hub.
    if not timm.is_model(name):
        raise Unscorable(f"timm has no model named {quoted(name)}.", ("architecture",))
    classes = hub.size(lambda n: timm.create_model(name, num_classes=n), shapes)
    channels = hub.size(lambda n: timm.create_model(name, in_chans=n), shapes) or 3
    options = {"num_classes": classes, "in_chans": channels}
    module, preloaded = timm.create_model(name, **options), []
    if hub.is_partial(module, shapes):
        repo = module.pretrained_cfg.get("hf_hub_id") or f"timm/{name}"
        file = hub.cached(repo, "model.safetensors") / "model.safetensors"
        overlay = {"file": str(file), "source": "file"}
        module = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
        head = module.pretrained_cfg["classifier"]
        preloaded = [key for key in module.state_dict() if not key.startswith(head)]
    else:
        module = modules.with_group_norm(module, shapes)
    return modules.network(module, shapes, f"timm's {name}", preloaded=preloaded, channels=channels)
