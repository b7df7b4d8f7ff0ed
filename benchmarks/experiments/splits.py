"""Private training rows, validation rows that make every choice, and test rows that report."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


class Rows(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor

    def save(self, path: Path) -> Path:
        np.savez(path, x=self.x.numpy(), y=self.y.numpy())
        return path


@dataclass(frozen=True)
class Splits:
    train: Rows
    validation: Rows
    test: Rows


def read(path: Path) -> tuple[Rows, Rows]:
    """The training and the test rows. Colour images come back with their channels first."""
    keys = ("x_train", "y_train", "x_test", "y_test")
    try:
        with np.load(path) as file:
            x, y, test_x, test_y = (torch.from_numpy(file[key]) for key in keys)
    except (OSError, KeyError, ValueError):
        raise SystemExit(f"Cannot read {path}. It must hold {', '.join(keys)}.") from None
    if x.ndim == 4:
        x, test_x = x.permute(0, 3, 1, 2), test_x.permute(0, 3, 1, 2)
    return Rows(x, y.long().flatten()), Rows(test_x, test_y.long().flatten())


def split(train: Rows, test: Rows, held_out: int | None = None) -> Splits:
    """Holds out the last rows, by default a tenth, for validation, and standardises by them.

    No ε would cover a mean or a scale that was fitted on the private rows.
    """
    cut = len(train.y) - (held_out or len(train.y) // 10)
    public = train.x[cut:].float()
    mean = public.mean(0)
    scale = (public - mean).std()

    def prepared(x: torch.Tensor, y: torch.Tensor) -> Rows:
        return Rows(((x - mean) / scale).contiguous(), y)

    return Splits(
        prepared(train.x[:cut], train.y[:cut]),
        prepared(train.x[cut:], train.y[cut:]),
        prepared(*test),
    )
