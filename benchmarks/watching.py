"""What `dpmerge.watch` adds to the training time of a small CNN, with its checkpoints.

Plain and watched runs take turns, and each pair gives one ratio of processor times.
"""

import contextlib
import statistics
import sys
import tempfile
import time
import warnings

import torch
from opacus import PrivacyEngine
from report import Report
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpmerge

ROWS, BATCH, EPOCHS, PAIRS = 10_000, 250, 2, 7


def small_cnn() -> nn.Module:
    """26,010 parameters, for images of 28 × 28."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1),
        nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1),
        nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10),
    )  # fmt: skip


def seconds(data: TensorDataset, mode: str, watched: bool) -> float:
    engine, model = PrivacyEngine(), small_cnn()
    model, optimizer, *ghost, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=DataLoader(data, BATCH),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    loss = ghost[0] if ghost else nn.CrossEntropyLoss()
    objects = {"engine": engine, "module": model, "optimizer": optimizer, "data_loader": loader}
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        with dpmerge.watch(f"{folder}/run", **objects) if watched else contextlib.nullcontext():
            for _ in range(EPOCHS):
                for x, y in loader:
                    optimizer.zero_grad()
                    loss(model(x), y).backward()
                    optimizer.step()
        return time.process_time() - start


def main() -> int:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    data = TensorDataset(torch.randn(ROWS, 1, 28, 28), torch.randint(10, (ROWS,)))
    report = Report()
    for mode, name in {"hooks": "flat", "ghost": "ghost"}.items():
        seconds(TensorDataset(*data[:BATCH]), mode, watched=True)  # pays for the imports
        pairs = []
        for turn in range(PAIRS):
            order = (False, True) if turn % 2 else (True, False)
            pairs.append({watched: seconds(data, mode, watched) for watched in order})
        added = sorted(100 * (pair[True] / pair[False] - 1) for pair in pairs)
        plain = statistics.median(pair[False] for pair in pairs)
        source = f"{plain:.1f} s a run; pairs from {added[0]:.1f} to {added[-1]:.1f}"
        report.at_most(f"Time added, {name} clipping, %", statistics.median(added), 5, source)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
