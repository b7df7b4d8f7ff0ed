"""BatchMemoryManager for trainers, which end an epoch after len(loader) batches.

Opacus only estimates that length. So a trainer stops within a batch, after a number of steps that
depends on the sampled sizes, and the signals to skip a step slip out of line.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from opacus.utils.batch_memory_manager import BatchSplittingSampler

from dpmerge_core.training.watching.patches import wrapped


def to_stated_length(optimizer: Any) -> AbstractContextManager[None]:
    """Splits this optimizer's batches into as many pieces as the loader says that it has."""

    def iterate(original: Any, splitter: Any) -> Iterator[list[int]]:
        return _pieces(splitter) if splitter.optimizer is optimizer else original(splitter)

    return wrapped(BatchSplittingSampler, "__iter__", iterate)


def _pieces(splitter: Any) -> Iterator[list[int]]:
    pieces, batches = len(splitter), len(splitter.sampler)
    # Those left were for batches that the trainer read ahead, and dropped.
    splitter.optimizer._step_skip_queue.clear()
    for number, indices in enumerate(splitter.sampler):
        count = max(1, (number + 1) * pieces // batches - number * pieces // batches)
        for place, piece in enumerate(np.array_split(indices, count), 1):
            splitter.optimizer.signal_skip_step(do_skip=place < count)
            yield piece.tolist()
