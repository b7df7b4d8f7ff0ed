"""The RDP accountant, on dp-accounting's default orders."""

import logging
from collections.abc import Sequence
from functools import lru_cache

import dp_accounting
import numpy as np
from dp_accounting.rdp import rdp_privacy_accountant

from dpmerge_core.accounting import mixture
from dpmerge_core.accounting.cost import Cost
from dpmerge_core.accounting.profiles import Floats
from dpmerge_core.messages import round_up

ORDERS: Floats = np.array(rdp_privacy_accountant.DEFAULT_RDP_ORDERS, dtype=float)

# dp-accounting logs each order whose series does not converge. Leaving one out is safe.
logging.getLogger("absl").addFilter(lambda record: "failed to converge" not in str(record.msg))


@lru_cache(maxsize=4096)
def _one_step(noise_multiplier: float, sample_rate: float) -> Floats:
    accountant = rdp_privacy_accountant.RdpAccountant()
    gaussian = dp_accounting.GaussianDpEvent(noise_multiplier)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(sample_rate, gaussian))
    # Round-off can leave a tiny divergence at or below zero, which would convert to ε = 0.
    return np.maximum(accountant.rdp, 0) + 1e-15 / (ORDERS - 1)


@lru_cache(maxsize=1024)
def curve(cost: Cost) -> Floats | None:
    """RDP at each order, or None where a claim with δ > 0 implies none."""
    if cost.unbounded:
        return np.full_like(ORDERS, np.inf)
    if any(claim.delta for claim in cost.claims):
        return None
    total = ORDERS * (cost.mu_squared / 2 + cost.rho)
    for phase in cost.phases:
        total += phase.steps * _one_step(phase.noise_multiplier, phase.sample_rate)
    for position in cost.mixtures:
        total += position.count * mixture.renyi(position, ORDERS)
    for claim in cost.claims:
        # ε-DP implies (ε²/2)-zCDP (Bun and Steinke, 2016).
        total += claim.epsilon * np.minimum(1, ORDERS * claim.epsilon / 2)
    return total


def mix(curves: Sequence[Floats], chances: Sequence[float]) -> Floats:
    """The RDP of releasing outcome i with chance i."""
    if len(curves) == 1:
        return curves[0]
    stacked = np.array(curves)
    terms = np.log(chances)[:, None] + (ORDERS - 1) * stacked
    return np.maximum(np.logaddexp.reduce(terms) / (ORDERS - 1), stacked.min(axis=0))


def to_epsilon(rdp: Floats, delta: float) -> float:
    return round_up(float(rdp_privacy_accountant.compute_epsilon(ORDERS, rdp, delta)[0]), 7)


def allowance(epsilon: float, delta: float) -> Floats:
    """The most RDP at each order that still converts to (ε, δ)."""
    return epsilon - np.log1p(-1 / ORDERS) + np.log(delta * ORDERS) / (ORDERS - 1)
