"""Noise and batches that no seed of the script's can repeat.

torch's CPU generator keeps 32 bits of a seed, so these come from numpy's, which takes 128 fresh
bits from the operating system for each step's noise and for each batch.
"""

import secrets

import numpy as np
import torch


def fresh_generator() -> np.random.Generator:
    return np.random.default_rng(secrets.randbits(128))


def poisson_sample(size: int, rate: float) -> list[int]:
    """Each of `size` indices with chance `rate`, independently."""
    generator = fresh_generator()
    chosen = generator.choice(size, generator.binomial(size, rate), replace=False, shuffle=False)
    return np.sort(chosen).tolist()


class Noise:
    """The Gaussian noise of one step."""

    def __init__(self) -> None:
        self._generator = fresh_generator()

    def like(self, reference: torch.Tensor, std: float, secure_mode: bool = False) -> torch.Tensor:
        # As in Opacus, secure mode sums four draws, against attacks on floating-point noise.
        if secure_mode:
            return torch.stack([self.like(reference, std / 2) for _ in range(4)]).sum(0)
        if reference.device.type == "cpu":
            dtype = np.float64 if reference.dtype == torch.float64 else np.float32
            noise = torch.from_numpy(self._generator.standard_normal(reference.shape, dtype))
        else:
            # An accelerator's generator keeps all 64 bits, and copying from the CPU is slow.
            generator = torch.Generator(reference.device).manual_seed(secrets.randbits(64))
            noise = torch.randn(reference.shape, generator=generator, device=reference.device)
        return noise.mul_(std).to(reference.dtype)

    def number(self, std: float) -> float:
        return self._generator.normal(0, std)
