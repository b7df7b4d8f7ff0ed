"""Figures from code that is not ours."""

import dp_accounting as dp
import mpmath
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
