"""The second opinion behind every certificate: PLDs built and composed by dp-accounting."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce

from dp_accounting.pld import privacy_loss_distribution, privacy_loss_mechanism

from dpmerge_core.accounting import figures, pld, profiles
from dpmerge_core.accounting.cost import Cost
from dpmerge_core.accounting.figures import Figure
from dpmerge_core.accounting.profiles import Profile


def confirmed(
    costs: Sequence[Cost],
    chances: Sequence[float],
    delta: float,
    grids: Mapping[Cost, float | None] | None = None,
) -> Figure:
    """The larger of our figure and dp-accounting's, on the given grids or else on ours."""

    def theirs(cost: Cost) -> Profile:
        grid = pld.grid_for(cost)
        if grid and grids and (given := grids.get(cost)):
            # A grid far from ours would take gigabytes, or say nothing.
            grid = min(max(given, grid / 4), grid * 4)
        try:
            return _profile(cost, grid)
        except ValueError:
            if grid is None:
                raise
            # dp-accounting rejects a grid point within round-off of log(1 − q).
            return _profile(cost, grid * 1.37)

    ours = figures.of_costs(costs, chances, delta)
    second = figures.of_costs(costs, chances, delta, profile=theirs)
    if ours.pld is None or second.pld is None:
        return ours
    return Figure(ours.rdp, max(ours.pld, second.pld), ours.note)


@lru_cache(maxsize=16)
def _profile(cost: Cost, grid: float | None) -> Profile:
    if cost.unbounded or not (cost.phases or cost.mu_squared):
        return pld.profile(cost)
    if grid is None:
        composed = privacy_loss_mechanism.GaussianPrivacyLoss(1 / math.sqrt(cost.mu_squared))
    else:
        kinds = [(p.noise_multiplier, p.sample_rate, p.steps) for p in cost.phases]
        if cost.mu_squared:
            kinds.append((1 / math.sqrt(cost.mu_squared), 1.0, 1))
        composed = reduce(
            lambda a, b: a.compose(b),
            (
                privacy_loss_distribution.from_gaussian_mechanism(
                    sigma, sampling_prob=rate, value_discretization_interval=grid
                ).self_compose(steps)
                for sigma, rate, steps in kinds
            ),
        )

    def profile(epsilon: float) -> tuple[float, float]:
        # Its public interface gives only the larger direction, which errs upward in a lottery.
        delta = float(composed.get_delta_for_epsilon(epsilon)) + cost.sampled_steps * pld.ROUND_OFF
        return delta, delta

    return profiles.with_claims(profile, cost.claims)
