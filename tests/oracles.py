"""Figures from code that is not ours."""

import math
from itertools import pairwise

import dp_accounting as dp
import mpmath
import numpy as np
from scipy import optimize


def event(*phases):
    return dp.ComposedDpEvent([
        dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(q, dp.GaussianDpEvent(sigma)), steps)
        for sigma, q, steps in phases
    ])  # fmt: skip


def pld(*phases, delta=1e-5, grid=1e-3):
    accountant = dp.pld.PLDAccountant(value_discretization_interval=grid)
    return accountant.compose(event(*phases)).get_epsilon(delta)


def rdp(*phases, delta=1e-5):
    return dp.rdp.RdpAccountant().compose(event(*phases)).get_epsilon(delta)


def gaussian_delta(mu, epsilon):
    with mpmath.workdps(60):
        mu, epsilon = mpmath.mpf(mu), mpmath.mpf(epsilon)
        cdf = mpmath.ncdf
        return float(cdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * cdf(-mu / 2 - epsilon / mu))


def gaussian(mu, delta=1e-5):
    if gaussian_delta(mu, 0) <= delta:
        return 0.0
    return optimize.brentq(
        lambda e: gaussian_delta(mu, e) - delta, 0, mu * mu + 20 * mu, xtol=1e-13
    )


def rdp_at(order, *phases):
    return dp.rdp.RdpAccountant([order]).compose(event(*phases)).rdp[0]


def sampled_gaussian_delta(sigma, rate, epsilon):
    """One step, to remove, at ε ≥ 0. It is the Gaussian's at the ε that sampling amplifies."""
    return rate * gaussian_delta(1 / sigma, math.log1p(math.expm1(epsilon) / rate))


def convolved(masses, times, length=None):
    """By direct sums in long double, whose positive terms keep their relative precision.

    Past `length`, mass is gathered in the last place.
    """
    masses = result = np.asarray(masses, np.longdouble)
    for bit in f"{times:b}"[1:]:
        for other in [result] + [masses] * (bit == "1"):
            result = np.convolve(result, other)
            if length and len(result) > length:
                result = np.append(result[: length - 1], result[length - 1 :].sum())
    return result


def delta_of(masses, losses, epsilon):
    return float(masses @ -np.expm1(np.minimum(epsilon - losses, 0)))


def direct(sigma, rate, steps, delta, grid, top):
    """A lower and an upper bound on ε to remove, from masses in 50 digits and with no FFT.

    The lower is that of an attacker who sees only the sum of the steps' cells. The upper is by
    connect-the-dots. Both hold up to a loss of `top`.
    """
    first, last = math.floor(math.log1p(-rate) / grid), math.ceil(top / grid)
    with mpmath.workdps(50):
        mu, q = 1 / mpmath.mpf(sigma), mpmath.mpf(rate)
        ratios = [mpmath.exp(mpmath.mpf(grid) * at) for at in range(first, last + 1)]
        edges = [mpmath.log((r - 1 + q) / q) / mu + mu / 2 if r > 1 - q else -99 for r in ratios]
        absent = [mpmath.ncdf(-x) for x in edges]
        present = [
            (1 - q) * a + q * mpmath.ncdf(mu - x) for a, x in zip(absent, edges, strict=True)
        ]
        cells = [[a - b for a, b in pairwise([*tail, 0])] for tail in (present, absent)]
        spread = [0] * (len(ratios) - 1) + [present[-1]]
        for at in range(len(ratios) - 1):
            up = (cells[0][at] - ratios[at] * cells[1][at]) / -mpmath.expm1(-grid)
            spread[at] += cells[0][at] - up
            spread[at + 1] += up
        seen, other, total = (
            convolved([str(mass) for mass in masses], steps, last - first * steps)
            for masses in (*cells, spread)
        )
    losses = grid * (np.arange(len(total)) + first * steps)
    return tuple(
        optimize.brentq(lambda e, at=at: float(at(e)) / delta - 1, 0, top, xtol=1e-12)
        for at in (
            lambda e: (seen - math.exp(e) * other).clip(min=0).sum(),
            lambda e: delta_of(total, losses, e),
        )
    )
