"""The certificate: all that is needed to recompute ε, built from allowed fields only.

Stored certificates must open in every later release. New keys may be added. A change to the
meaning of a key, or a key that raises ε, needs a new FORMAT_VERSION and a reader for the old one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dpmerge_core.accounting import figures, pld, reference, stepwise
from dpmerge_core.accounting.cost import Cost, cost_of
from dpmerge_core.accounting.figures import Figure
from dpmerge_core.portfolio import limits
from dpmerge_core.portfolio.certified import FORMAT, FORMAT_VERSION, run_from_json, run_to_json
from dpmerge_core.steps import Steps


@dataclass(frozen=True)
class Statement:
    """A release as a distribution over sets of steps, and the outcome that was released."""

    outcomes: tuple[Steps, ...]
    chances: tuple[float, ...]
    delta: float
    released: int = 0
    # For an average of one-shot releases: each (share of the sensitivity, σ).
    one_shot: tuple[tuple[float, float], ...] = ()
    grids: tuple[float | None, ...] = ()

    @property
    def costs(self) -> list[Cost]:
        if self.one_shot:
            return [stepwise.one_shot_cost(self.one_shot)]
        return [cost_of(steps) for steps in self.outcomes]

    def figure(self) -> Figure:
        return reference.confirmed(tuple(self.costs), self.chances, self.delta, self.grids)

    def own_figure(self) -> Figure:
        """The ε of the released weights, with no credit for the lottery."""
        at = slice(self.released, self.released + 1)
        return reference.confirmed(tuple(self.costs[at]), (1.0,), self.delta, self.grids[at])


def figure_to_json(figure: Figure) -> dict[str, Any]:
    return {"epsilon": figure.epsilon, **(figure.to_json() or {})}


def to_json(statement: Statement, keys: Mapping[str, str]) -> dict[str, Any]:
    """`keys` gives each run its lasting random key: a run_id is the user's own text."""
    outcomes = zip(statement.outcomes, statement.chances, statement.costs, strict=True)
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "delta": statement.delta,
        "certified": figure_to_json(statement.figure()),
        "released_model": figure_to_json(statement.own_figure()),
        "notes": statement.figure().note,
        "neighbouring": "add-or-remove",
        "released_outcome": statement.released,
        "outcomes": [
            {
                "chance": chance,
                "pld_grid": pld.grid_for(cost),
                "runs": [run_to_json(run, keys[run.key]) for run in steps],
            }
            for steps, chance, cost in outcomes
        ],
        "one_shot_shares": [share for share, _ in statement.one_shot],
    }


def from_json(document: Mapping[str, Any]) -> Statement:
    """Raises KeyError, TypeError or ValueError on whatever is missing or impossible."""
    listed = document["outcomes"]
    if not 1 <= len(listed) <= limits.MODELS or any(len(o["runs"]) > limits.RUNS for o in listed):
        raise ValueError(f"outcomes must list 1 to {limits.MODELS} sets of runs")
    outcomes = tuple(tuple(map(run_from_json, outcome["runs"])) for outcome in listed)
    chances = tuple(float(outcome["chance"]) for outcome in listed)
    if not (all(chance > 0 for chance in chances) and abs(sum(chances) - 1) < 1e-9):
        raise ValueError("the chances must be above 0 and sum to 1")
    if document["released_outcome"] not in range(len(outcomes)):
        raise ValueError("released_outcome is not one of the outcomes")
    if document["neighbouring"] != "add-or-remove":
        raise ValueError("neighbouring must be 'add-or-remove'")
    delta = float(document["delta"])
    figures.check_delta(delta)
    grids = tuple(outcome["pld_grid"] and float(outcome["pld_grid"]) for outcome in listed)
    if not all(grid is None or grid > 0 for grid in grids):
        raise ValueError("pld_grid must be above 0")
    shares = [float(share) for share in document["one_shot_shares"]]
    return Statement(
        outcomes,
        chances,
        delta,
        int(document["released_outcome"]),
        _one_shot(shares, outcomes),
        grids,
    )


def _one_shot(shares: list[float], outcomes: tuple[Steps, ...]) -> tuple[tuple[float, float], ...]:
    if not shares:
        return ()
    runs = outcomes[0]
    single = all(run.length == 1 and run.phases[0].sample_rate == 1 for run in runs)
    if (
        len(outcomes) > 1
        or len(shares) != len(runs)
        or not single
        or not all(0 < s <= 1 for s in shares)
    ):
        raise ValueError("one_shot_shares needs one share for each one-step run")
    return tuple(
        (s, run.phases[0].noise_multiplier / run.group) for s, run in zip(shares, runs, strict=True)
    )
