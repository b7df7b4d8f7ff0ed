"""LoRA adapters, as peft and loralib name them. Their updates B·A are averaged, not the factors."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dpmerge_core.portfolio.model import Model
from dpmerge_core.scoring import Unscorable

if TYPE_CHECKING:
    from torch import Tensor

_FACTOR = re.compile(r"(.*?)lora_(embedding_)?([AB])((?:\.(?!weight$)\w+)?(?:\.weight)?)")
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Adapter:
    """The keys of one layer's factors, and the plain name of the weight that they update."""

    a: str
    b: str
    target: str
    embedding: bool


def is_factor(key: str) -> bool:
    return bool(_FACTOR.fullmatch(key))


def is_spare(key: str) -> bool:
    """A factor, or the untrained copy that peft keeps of a head."""
    return is_factor(key) or ".original_module." in key


def plain_name(key: str) -> str:
    """The tensor's name in the model before peft wrapped it."""
    return re.sub(r"\bbase_model\.model\.|(?<=\.)(base_layer|modules_to_save\.\w+)\.", "", key)


def shapes_of(model: Model) -> dict[str, tuple[int, ...]]:
    tensors = model.checkpoint.tensors if model.checkpoint else {}
    return {key: facts.shape for key, facts in tensors.items()}


def is_adapted(model: Model) -> bool:
    return bool(model.checkpoint) and any("lora_" in key for key in shapes_of(model))


def adapters(shapes: Shapes) -> list[Adapter]:
    found = []
    for key in shapes:
        if (match := _FACTOR.fullmatch(key)) and match[3] == "A":
            layer, embedding, _, end = match.groups("")
            b = f"{layer}lora_{embedding}B{end}"
            if len(shapes[key]) < 2 or shapes.get(b, ())[1:2] != shapes[key][:1]:
                raise Unscorable(f"{key} has no matching {b}.")
            found.append(Adapter(key, b, plain_name(f"{layer}weight"), bool(embedding)))
    odd = [key for key in shapes if "lora_" in key and not is_factor(key)]
    if odd or len({adapter.target for adapter in found}) < len(found):
        raise Unscorable(
            "it is not plain LoRA with one adapter a layer. Save it with the adapters merged in."
        )
    return found


def lacks_base(shapes: Shapes) -> bool:
    held = {plain_name(key) for key in shapes}
    return any(adapter.target not in held for adapter in adapters(shapes))


def scale(model: Model, rank: int) -> float:
    if model.training.lora_alpha is None:
        raise Unscorable(
            "its tensors do not tell how its LoRA updates are scaled. Set the lora_alpha column, "
            "or add its adapter_config.json.",
            ("lora_alpha",),
        )
    return model.training.lora_alpha / (math.sqrt(rank) if model.training.use_rslora else rank)


def update(
    adapter: Adapter, a: "Tensor", b: "Tensor", shape: Sequence[int], model: Model
) -> "Tensor":
    """B·A in the shape of the weight. GPT-2's layers and embeddings keep theirs transposed."""
    product = b.flatten(1).float() @ a.flatten(1).float()
    flipped = adapter.embedding or (model.training.fan_in_fan_out or False)
    if len(shape) == 2 and shape[0] != shape[1]:
        flipped = tuple(product.shape) != tuple(shape)
    if product.numel() != math.prod(shape):
        raise Unscorable(f"{adapter.a} does not fit the weight that it updates.")
    return (product.T if flipped else product).reshape(tuple(shape))


def refactored(
    terms: Sequence[tuple[float, "Tensor", "Tensor"]], rank: int
) -> tuple["Tensor", "Tensor"]:
    """A and B with B·A = Σ weight·Bᵢ·Aᵢ. They come from its SVD, so they show no single input."""
    import torch

    left, small_left = torch.linalg.qr(
        torch.cat([w * b.flatten(1).double() for w, _, b in terms], 1)
    )
    right, small_right = torch.linalg.qr(torch.cat([a.flatten(1).double() for _, a, _ in terms]).T)
    u, values, vh = torch.linalg.svd(small_left @ small_right.T, full_matrices=False)
    b, a = left @ u * values.sqrt(), values.sqrt()[:, None] * (vh @ right.T)
    _, first_a, first_b = terms[0]
    a = torch.nn.functional.pad(a, (0, 0, 0, rank - len(a))).reshape(rank, *first_a.shape[1:])
    b = torch.nn.functional.pad(b, (0, rank - b.shape[1])).reshape(-1, rank, *first_b.shape[2:])
    return a.to(first_a.dtype).contiguous(), b.to(first_b.dtype).contiguous()
