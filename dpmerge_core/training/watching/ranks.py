"""What the processes of a distributed run tell one another. A lone process tells itself."""

from typing import Any, TypeVar

from torch import distributed

from dpmerge_core.common.errors import InputError

T = TypeVar("T")


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def is_first() -> bool:
    return count() == 1 or distributed.get_rank() == 0


def gather(mine: T | InputError) -> list[T]:
    """Every rank's value. One rank's error is raised on all, so that none is left waiting."""
    found: list[Any] = [mine] * count()
    if len(found) > 1:
        distributed.all_gather_object(found, mine)
    for value in found:
        if isinstance(value, InputError):
            raise value
    return found


def check(optimizer: Any) -> None:
    if getattr(optimizer, "world_size", 1) != count():
        raise InputError(
            f"{count()} processes are training, and the optimizer does not sum over them. Wrap the "
            "model in DistributedDataParallel before make_private."
        )
