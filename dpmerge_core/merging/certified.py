"""The certified ε of a model, a merge and a whole portfolio."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from dpmerge_core import steps
from dpmerge_core.accounting import figures, risk
from dpmerge_core.accounting.cost import Cost
from dpmerge_core.accounting.figures import EpsilonBounds
from dpmerge_core.accounting.profiles import Floats
from dpmerge_core.common.display import listing
from dpmerge_core.merging.merge import Merge
from dpmerge_core.merging.outcomes import Outcome, outcomes_of
from dpmerge_core.portfolio.model import Model, Portfolio


def own_figure(model: Model, delta: float) -> EpsilonBounds:
    return figures.of_steps(model.steps, delta)


def joint_figure(models: Sequence[Model], delta: float) -> EpsilonBounds:
    return figures.of_steps(steps.union(model.steps for model in models), delta)


def all_in_figure(portfolio: Portfolio, delta: float) -> EpsilonBounds:
    if portfolio.left_out:
        return EpsilonBounds(
            note=f"It would count {listing(portfolio.left_out)}, whose ε is not known."
        )
    return joint_figure(portfolio.models, delta)


def certified_figure(portfolio: Portfolio, merge: Merge, delta: float) -> EpsilonBounds:
    outcomes = outcomes_of(portfolio, merge)
    if (lottery := _lottery(tuple(outcomes), delta)) is None:
        return EpsilonBounds(note=figures.SHARED_NOISE)
    return lottery.figure(list(outcomes.values()))


def attack_profile(portfolio: Portfolio, merge: Merge) -> Floats:
    """δ at each of risk.EPSILONS. It is 1 throughout where there is no guarantee."""
    outcomes = outcomes_of(portfolio, merge)
    if (costs := _costs(outcomes)) is None:
        return np.ones_like(risk.EPSILONS)
    return risk.deltas(costs, list(outcomes.values()))


def _costs(outcomes: Iterable[Outcome]) -> tuple[Cost, ...] | None:
    costs = [outcome.cost for outcome in outcomes]
    return None if None in costs else tuple(filter(None, costs))


@lru_cache(maxsize=4)
def _lottery(outcomes: tuple[Outcome, ...], delta: float) -> figures.Lottery | None:
    """A drag under RS changes only the chances, so this is found again at each move."""
    costs = _costs(outcomes)
    return None if costs is None else figures.lottery(costs, delta)
