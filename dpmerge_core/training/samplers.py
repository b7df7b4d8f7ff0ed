"""How a data loader picks its records."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_POISSON = ("UniformWithReplacementSampler", "DistributedUniformWithReplacementSampler")
# These pick records without looking at them.
_BLIND = ("SequentialSampler", "RandomSampler", "SeedableRandomSampler", "SubsetRandomSampler",
          "DistributedSampler", "list", "tuple", "range", "ndarray", "Tensor")  # fmt: skip
# BatchMemoryManager's, and the one with which Accelerate resumes. Each passes batches on.
_WRAPPERS = {"BatchSplittingSampler": "sampler", "SkipBatchSampler": "batch_sampler"}
_LIBRARIES = ("builtins", "numpy", "torch", "opacus", "accelerate")


def kind_of(sampler: Any) -> str:
    """The class whose __iter__ picks the records. A user's own is never taken for a library's."""
    owner = next((one for one in type(sampler).__mro__ if "__iter__" in vars(one)), type(sampler))
    known = owner.__module__.partition(".")[0] in _LIBRARIES
    return owner.__name__ if known else f"{owner.__module__}.{owner.__name__}"


def batch_sampler(sampler: Any) -> Any:
    """The sampler of the logical batches, given a loader's batch_sampler."""
    while attribute := _WRAPPERS.get(kind_of(sampler)):
        sampler = getattr(sampler, attribute)
    return sampler


def batches_of(loader: Any) -> Any:
    """A loader with batch_size=None takes its batches from its sampler."""
    return batch_sampler(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


def picker(loader: Any) -> Any:
    """The sampler that picks the records, inside any that only group them."""
    batches = batches_of(loader)
    return batches.sampler if kind_of(batches) == "BatchSampler" else batches


def is_poisson(loader: Any) -> bool:
    sampler = picker(loader)
    return kind_of(sampler) in _POISSON and sampler is batches_of(loader)


def is_blind(loader: Any) -> bool:
    return kind_of(picker(loader)) in _BLIND


def records(dataset: Any) -> NDArray[np.int64]:
    """A number for the record at each index. Subset and ConcatDataset can list a record twice."""
    from torch.utils.data import ConcatDataset, Subset

    first_numbers: dict[int, int] = {}
    total = 0

    def numbers(part: Any) -> NDArray[np.int64]:
        nonlocal total
        if isinstance(part, Subset):
            return numbers(part.dataset)[np.asarray(part.indices, dtype=np.int64)]
        if isinstance(part, ConcatDataset):
            return np.concatenate([numbers(one) for one in part.datasets])
        if id(part) not in first_numbers:
            first_numbers[id(part)] = total
            total += len(part)
        return first_numbers[id(part)] + np.arange(len(part))

    return numbers(dataset)


def most_copies(numbers: NDArray[np.int64]) -> int:
    return int(np.bincount(numbers).max(initial=1))


def most_uses(loader: Any) -> int:
    """How often one pass of a blind sampler can give the same record."""
    sampler, numbers = picker(loader), records(loader.dataset)
    match kind_of(sampler):
        case "SequentialSampler":
            return most_copies(numbers)
        case "RandomSampler" | "SeedableRandomSampler":
            if sampler.replacement:
                return sampler.num_samples
            return math.ceil(sampler.num_samples / len(sampler.data_source)) * most_copies(numbers)
        case "DistributedSampler":
            return math.ceil(sampler.total_size / len(sampler.dataset)) * most_copies(numbers)
        case "SubsetRandomSampler":
            sampler = sampler.indices
    return most_copies(numbers[np.concatenate([np.ravel(one) for one in sampler]).astype(int)])
