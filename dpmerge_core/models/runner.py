"""Runs merged weights over the validation data."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from dpmerge_core.messages import InputError, listing
from dpmerge_core.models import Unscorable, averaging, labels, mlp
from dpmerge_core.models.mlp import Network
from dpmerge_core.portfolio.validation import Validation
from dpmerge_core.portfolio.values import Model, Portfolio

_KEEP_BYTES = 512 * 2**20
_BATCH = 4096


class Runner:
    def __init__(self, portfolio: Portfolio, data: Validation) -> None:
        self.data = data
        small = sum(m.file.stat().st_size for m in portfolio.models if m.file) <= _KEEP_BYTES
        self._load = cache(averaging.load) if small else averaging.load
        self.network = cache(self._network)
        self._classes = cache(lambda outputs, names: labels.class_indices(data, outputs, names))
        self.notes: dict[Model, str] = {}

    def _network(self, model: Model) -> Network:
        assert model.checkpoint and model.file
        try:
            network = mlp.infer(model.checkpoint.tensors, model.fields.get("activation"))
        except Unscorable as reason:
            raise Unscorable(f"{model.name} cannot be run: {reason}") from None
        if network is None:
            raise Unscorable(f"{model.name} cannot be run: it is not a linear model or an MLP.")
        width = self.data.x[0].size
        if network.width not in (None, width):
            unused = (
                f" Not used as inputs: {listing(self.data.others)}." if self.data.others else ""
            )
            raise InputError(
                f"{self.data.file.name}: it has {width} inputs a row, but {model.file.name} takes "
                f"{network.width}.{unused} Give the same columns, in the same order, "
                "as in training."
            )
        return network

    def correct(self, models: Sequence[Model], weights: Sequence[float]) -> NDArray[np.bool_]:
        """Whether the average of `models` gets each row right."""
        network = [self.network(model) for model in models][0]  # noqa: RUF015
        tensors = averaging.average(models, weights, self._load)
        x = self.data.x
        with torch.inference_mode():
            batches = (np.array(x[at : at + _BATCH], np.float32) for at in range(0, len(x), _BATCH))
            outputs = np.concatenate(
                [network.forward(tensors, torch.from_numpy(b)).numpy() for b in batches]
            )
        truth, _, note = self._classes(outputs.shape[1], models[0].fields.get("classes"))
        self.notes[models[0]] = f"Run as {network.description}. {note}".strip()
        return truth == (outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(axis=1))
