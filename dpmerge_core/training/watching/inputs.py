"""Notices a model that is given the same rows again while the loader moves on.

Fixed batches have one size, so their number of rows cannot show that the loop kept an old one.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import BackwardHook

from dpmerge_core.common.errors import InputError
from dpmerge_core.training.watching.patches import opacus_hook, wrapped

_COLUMNS, _REMEMBERED = 4096, 10_000
# Fewer different rows could come again by chance, or be positions and not records.
_DIFFERENT_ROWS = 8


class Inputs:
    def __init__(self, model: nn.Module) -> None:
        self._layers = set(model.modules())
        self._sketches: list[torch.Tensor] = []  # a number for each row, since the last step
        self._batches: dict[int, set[int]] = {}  # that each input may have come from

    def followed(self) -> AbstractContextManager[None]:
        return wrapped(BackwardHook, "setup_input_hook", self._note)

    def _note(self, original: Any, hook: Any, inputs: Any) -> Any:
        first = inputs[0] if inputs else None
        # An input with a gradient depends on the weights, so it never repeats.
        fixed = isinstance(first, torch.Tensor) and not first.requires_grad and first.numel()
        training = hook.module in self._layers and hook.module.training and torch.is_grad_enabled()
        if fixed and training and (opacus := opacus_hook(hook)):
            self._sketches.append(_sketch(inputs[0], opacus.keywords["batch_first"]))
        return original(hook, inputs)

    def step(self, batches: set[int]) -> None:
        """`batches` names, by their records, all that this step's inputs can have come from."""
        sketches, self._sketches = self._sketches, []
        for rows in (tuple(sketch.tolist()) for sketch in sketches):
            if len(set(rows)) < _DIFFERENT_ROWS:
                continue
            key = hash(rows)
            if batches.isdisjoint(self._batches.pop(key, batches)):
                raise InputError(
                    "the model was given the same rows as in an earlier step, and data_loader gave "
                    "other records. Train on each batch as it comes, and keep none for later."
                )
            self._batches[key] = batches
            if len(self._batches) > _REMEMBERED:
                del self._batches[next(iter(self._batches))]


def _sketch(values: torch.Tensor, batch_first: bool) -> torch.Tensor:
    values = values if batch_first or values.ndim < 2 else values.transpose(0, 1)
    rows = torch.atleast_1d(values).unsqueeze(-1).flatten(1)[:, :_COLUMNS]
    return (rows * torch.linspace(1, 2, rows.shape[1], device=rows.device)).sum(1)
