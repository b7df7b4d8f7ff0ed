"""Trains a demo's linear model with Opacus."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

from dpmerge_core.common import progress
from dpmerge_core.demos.datasets import Data


def train(
    examples: Data, batch: int, seed: int, stages: Mapping[str, tuple[int, float, float]], out: Path
) -> None:
    """Each stage is (steps, σ, learning rate), and ends in a checkpoint of its name."""
    # A generator of the run's own, because the app's other threads share the global one.
    generator = torch.Generator().manual_seed(seed)
    model = torch.nn.Linear(examples.x.shape[1], int(examples.y.max()) + 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    data = TensorDataset(torch.tensor(examples.x), torch.tensor(examples.y).long())
    # Opacus warns that seeded noise is not secure, which is moot on public data.
    with warnings.catch_warnings(action="ignore"), _one_thread():
        engine = PrivacyEngine(accountant="rdp")
        private, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
            data_loader=DataLoader(data, batch_size=batch, generator=generator),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            noise_generator=generator,
        )
        batches = chain.from_iterable(repeat(loader))
        doing = "Training the demo's models with Opacus. This happens once."
        for name, (steps, sigma, rate) in progress.track(list(stages.items()), doing):
            optimizer.noise_multiplier, optimizer.param_groups[0]["lr"] = sigma, rate
            for inputs, labels in islice(batches, steps):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(private(inputs), labels).backward()
                optimizer.step()
            engine.save_checkpoint(path=out / f"{name}.pt", module=private, optimizer=optimizer)


@contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine, threads that wait for one another take ten times as long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
