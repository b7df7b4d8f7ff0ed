"""Adaptive clipping's second release: a noisy count of the rows that were not clipped.

Andrew et al. (2021, theorem 1) price it as a sum of ±1/2, divided by a batch size that is known in
advance. Opacus divides by the observed size, and under ghost clipping also scales both noises by
it and draws from the seeded generator. So the count is made here, as the theorem has it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from opacus.optimizers import AdaClipDPOptimizer

from dpmerge_core.common.errors import InputError
from dpmerge_core.training.watching.entropy import Noise


class AdaptiveClipping:
    """Does nothing unless the optimizer or the ghost criterion adapts the norm."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._in_optimizer = isinstance(optimizer, AdaClipDPOptimizer)
        self._ghost_loss: Any = None
        self.planned = False  # A plan's σ replaces the first one.
        self._count = 0.0  # +1/2 for each row under the norm, and −1/2 for each over it

    @property
    def _batch_size(self) -> float:
        return self._optimizer.expected_batch_size * getattr(self._optimizer, "world_size", 1)

    @property
    def _ghost_count_std(self) -> float:
        return self._batch_size / 20  # the paper's choice, and Opacus's

    @property
    def first_ghost_multiplier(self) -> float | None:
        """Adaptive ghost clipping keeps this σ, whatever a noise scheduler sets."""
        return self._ghost_loss and self._ghost_loss.initial_noise_multiplier

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Around one physical batch. Opacus's own count forgets all but a step's last."""
        before = self._optimizers_count()
        yield
        self._count += self._optimizers_count() - before

    def _optimizers_count(self) -> float:
        optimizer = self._optimizer
        if not self._in_optimizer:
            return 0.0
        return float(optimizer.unclipped_num) - optimizer.sample_size / 2

    def count_ghost(self, original: Any, loss: Any, norms: torch.Tensor) -> tuple[float, float]:
        """The norm and σ for this physical batch. The norm moves only between noisy steps."""
        if loss.optimizer is not self._optimizer:
            return original(loss, norms)
        if self.planned:
            loss.initial_noise_multiplier = self._optimizer.noise_multiplier
        self._ghost_loss, sigma = loss, loss.initial_noise_multiplier
        if not sigma < 2 * self._ghost_count_std:
            raise InputError(
                "dpmerge.watch: adaptive clipping needs a batch size above 10 × noise_multiplier."
            )
        self._count += int((norms <= loss.module.max_grad_norm).sum()) - len(norms) / 2
        raised = sigma and (sigma**-2 - (2 * self._ghost_count_std) ** -2) ** -0.5
        return loss.module.max_grad_norm, raised

    def before_noise(self) -> None:
        if self._in_optimizer:
            self._optimizer.sample_size = self._batch_size
            self._optimizer.unclipped_num = torch.tensor(self._count + self._batch_size / 2)

    def release(self, noise: Noise, other_stds: list[float]) -> tuple[float, float]:
        """The count's noise, and this rank's share of a ghost count. The first rank adds noise."""
        count, self._count = self._count, 0.0
        if self._in_optimizer:
            return min(other_stds, default=0.0), 0.0
        if self._ghost_loss is None:
            return math.inf, 0.0
        std = self._ghost_count_std
        return std, count + (0.0 if getattr(self._optimizer, "rank", 0) else noise.number(std))

    def move_ghost_norm(self, noisy_count: float, batches: int) -> None:
        if (loss := self._ghost_loss) is None:
            return
        unclipped = 0.5 + noisy_count / (self._batch_size * batches)
        step = -loss.clipbound_learning_rate * (unclipped - loss.target_unclipped_quantile)
        norm = loss.module.max_grad_norm * math.exp(step)
        norm = min(max(norm, loss.min_clipbound), loss.max_clipbound)
        loss.module.max_grad_norm = self._optimizer.max_grad_norm = norm
