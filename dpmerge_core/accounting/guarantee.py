"""What a certificate or a report states: all that its ε is computed from."""

from dataclasses import dataclass

from dpmerge_core.accounting import reference, stepwise
from dpmerge_core.accounting.cost import Cost, cost_of
from dpmerge_core.accounting.figures import EpsilonBounds
from dpmerge_core.steps import Steps


def outcome_cost(steps: Steps, one_shot_shares: tuple[float, ...]) -> Cost:
    """With shares, the runs are one-shot releases, and each has that share of the sensitivity."""
    if not one_shot_shares:
        return cost_of(steps)
    sigmas = (run.phases[0].noise_multiplier / run.group for run in steps)
    return stepwise.one_shot_cost(list(zip(one_shot_shares, sigmas, strict=True)))


@dataclass(frozen=True)
class Guarantee:
    """A release as a distribution over sets of steps, and the outcome that was released."""

    outcomes: tuple[Steps, ...]
    chances: tuple[float, ...]
    delta: float
    released: int = 0
    one_shot_shares: tuple[float, ...] = ()
    grids: tuple[float | None, ...] = ()

    @property
    def costs(self) -> list[Cost]:
        return [outcome_cost(steps, self.one_shot_shares) for steps in self.outcomes]

    def figure(self) -> EpsilonBounds:
        """Confirmed by dp-accounting."""
        return reference.confirmed(tuple(self.costs), self.chances, self.delta, self.grids)

    def own_figure(self) -> EpsilonBounds:
        """The ε of the released weights, with no credit for the lottery."""
        at = slice(self.released, self.released + 1)
        return reference.confirmed(tuple(self.costs[at]), (1.0,), self.delta, self.grids[at])
