"""Marks by which a trained tensor is known under another name, shape or precision.

Noise moves every coordinate, so a tensor's first values tell it from any other.
"""

import hashlib
from collections.abc import Iterable

import torch

_VALUES, _DIGITS = 64, 12
# With the fewest values that do not agree by chance. A wider type holds float32's exactly.
_PRECISIONS = {torch.float32: 2, torch.float16: 8, torch.bfloat16: 8}


def _heads(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [t.detach().flatten()[:_VALUES].cpu().float() for t in tensors if t.is_floating_point()]


def _marks(heads: Iterable[torch.Tensor]) -> set[str]:
    # A constant is how biases and scales begin.
    varied = (head.numpy() for head in heads if (head != head[:1]).any())
    return {hashlib.sha256(one.tobytes()).hexdigest()[:_DIGITS] for one in varied}


def as_they_are(tensors: Iterable[torch.Tensor]) -> set[str]:
    return _marks(_heads(tensors))


def in_each_precision(tensors: Iterable[torch.Tensor]) -> set[str]:
    return _marks(
        head.to(dtype).float()
        for head in _heads(tensors)
        for dtype, fewest in _PRECISIONS.items()
        if len(head) >= fewest
    )


def cell(marks: set[str]) -> str:
    return "".join(sorted(marks))


def from_cell(text: str) -> set[str]:
    return {text[at : at + _DIGITS] for at in range(0, len(text), _DIGITS)}
