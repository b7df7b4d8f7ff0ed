"""Where models are scored. The CPU needs no import of torch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dpmerge_core.common.display import listing, quoted
from dpmerge_core.common.errors import InputError

CPU = "cpu"
# torch's precision settings belong to the whole process.
_PRECISION = threading.RLock()


def checked(device: object) -> str:
    """The name of a device that this machine has. None is the CPU."""
    name = str(device or CPU).strip().lower()
    if name == CPU:
        return name
    import torch

    present = [CPU]
    if kind := torch.accelerator.current_accelerator(check_available=True):
        numbered = (f"{kind.type}:{at}" for at in range(torch.accelerator.device_count()))
        present += [kind.type, *numbered]
    if name not in present:
        raise InputError(
            f"device is {quoted(device)}, but torch {torch.__version__} finds only "
            f"{listing(present, 10)} here. Name one of those, or install a torch that is built "
            "for your GPU."
        )
    return name


@contextmanager
def in_full_precision(device: str) -> Iterator[None]:
    """NVIDIA's GPUs may round float32 to TF32's three digits. Convolutions do so by default."""
    if device == CPU:
        yield
        return
    from torch.backends import cuda, cudnn

    switches: tuple[Any, ...] = (cuda.matmul, cudnn.conv, cudnn.rnn)  # type: ignore[attr-defined]
    with _PRECISION:
        before = [switch.fp32_precision for switch in switches]
        try:
            for switch in switches:
                switch.fp32_precision = "ieee"
            yield
        finally:
            for switch, precision in zip(switches, before, strict=True):
                switch.fp32_precision = precision
