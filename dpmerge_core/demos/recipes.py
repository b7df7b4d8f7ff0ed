"""The demo portfolios: real Opacus runs on public data."""

import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from dpmerge_core.common import progress, storage
from dpmerge_core.common.errors import InputError
from dpmerge_core.demos import datasets
from dpmerge_core.demos.datasets import Data
from dpmerge_core.ledger.dataset import DEMO
from dpmerge_core.reading.tables.runs_table import write_runs_table

_EPOCHS = 10
# Raise this when the recipe changes, so that no cache outlives it.
_RECIPE = 2


@dataclass(frozen=True)
class Demo:
    title: str
    target: float
    runs: dict[str, tuple[float, float, int]]  # name: (σ, learning rate, seed)
    data: Callable[[], Data] = datasets.images
    source: str = "MNIST"
    batch: int = 200
    unit: str = "record"
    group: str | None = None


DEMOS = {
    "repeated": Demo(
        "Repeated runs",
        0.5,
        {
            "A": (9.56, 0.25, 804_615_273_901),
            "B": (9.56, 0.25, 271_930_468_552),
            "C": (9.56, 0.25, 935_208_147_663),
            "D": (2.85, 1.0, 518_742_093_374),
        },
    ),
    "ladder": Demo(
        "A ladder",
        3.0,
        {
            "A": (5.15, 0.5, 642_081_539_715),
            "B": (3.44, 0.8, 397_456_820_186),
            "C": (1.68, 1.5, 160_873_942_507),
            "D": (0.99, 2.5, 729_314_605_848),
        },
    ),
    "survey": Demo(
        "A survey of people",
        1.0,
        {
            "Strictest": (30.9, 0.5, 483_920_175_316),
            "Strict A": (11.5, 0.8, 926_157_403_872),
            "Strict B": (11.5, 0.8, 315_806_294_741),
            "Middle": (3.96, 1.0, 758_243_019_635),
            "Loose": (1.68, 1.5, 204_679_538_129),
        },
        datasets.survey,
        "the General Social Survey",
        batch=100,
        unit="person",
        group="group",
    ),
}


def cached_demo(name: str) -> Path:
    """The demo's folder, trained on first use."""
    folder = storage.home() / "demo" / f"{name}-{_RECIPE}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if not (folder / "runs.csv").exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _write(DEMOS[name], Path(scratch, "demo"))
                shutil.rmtree(folder, ignore_errors=True)
                Path(scratch, "demo").rename(folder)
    return folder


def write_demo(name: str, out: Path) -> None:
    files = list(cached_demo(name).iterdir())
    try:
        for file in files:
            if (out / file.name).exists() and storage.sha256(out / file.name) != storage.sha256(
                file
            ):
                raise InputError(
                    f"{out}: it already holds another {file.name}. Choose a new folder."
                )
        out.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, out / file.name)
    except OSError as error:
        raise InputError(
            f"{out}: cannot write here ({error.strerror}). Choose another folder."
        ) from None


def _write(demo: Demo, folder: Path) -> None:
    folder.mkdir()
    data, rows = demo.data(), []
    doing = "Training the demo's models with Opacus. This happens once."
    for name, (sigma, rate, seed) in progress.track(list(demo.runs.items()), doing):
        _train(data, demo.batch, sigma, rate, seed, folder / f"{name}.pt")
        rows.append({
            "name": name, "file": f"{name}.pt", "noise_multiplier": sigma,
            "sample_rate": demo.batch / len(data.y), "steps": _EPOCHS * len(data.y) // demo.batch,
            "sampling": "poisson", "max_grad_norm": 1.0, "learning_rate": rate, "optimizer": "sgd",
            "momentum": 0, "dataset": f"{DEMO} ({demo.source})", "dataset_size": len(data.y),
            "unit": demo.unit, "seed": seed,
        })  # fmt: skip
    write_runs_table(folder / "runs.csv", rows)
    data.validation.to_csv(folder / "validation.csv", index=False, float_format="%.5g")


@contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine, threads that wait for one another take ten times as long."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _train(examples: Data, batch: int, sigma: float, rate: float, seed: int, path: Path) -> None:
    import torch
    from opacus import PrivacyEngine
    from torch.utils.data import DataLoader, TensorDataset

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
            optimizer=torch.optim.SGD(model.parameters(), lr=rate),
            data_loader=DataLoader(data, batch_size=batch, generator=generator),
            noise_multiplier=sigma,
            max_grad_norm=1.0,
            noise_generator=generator,
        )
        for _ in range(_EPOCHS):
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(private(inputs), labels).backward()
                optimizer.step()
        engine.save_checkpoint(path=path, module=private, optimizer=optimizer)
