"""ε by both accountants, for one set of steps or a lottery over several."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dpmerge_core.accounting import pld, profiles, rdp
from dpmerge_core.accounting.cost import Cost, cost_of
from dpmerge_core.accounting.profiles import Profile
from dpmerge_core.messages import InputError, round_up
from dpmerge_core.steps import Steps, shares_noise

DEFAULT_DELTA = 1e-5

SHARED_NOISE = (
    "Two of these runs drew the same noise, and combining them can cancel it, so there is no ε."
)


@dataclass(frozen=True)
class Figure:
    """ε by each accountant. None is 'not available', and `note` says why."""

    rdp: float | None = None
    pld: float | None = None
    note: str = ""

    @property
    def epsilon(self) -> float | None:
        """The smaller of the two: both are bounds, so decisions use this one."""
        return min((e for e in (self.rdp, self.pld) if e is not None), default=None)

    def within(self, target: float) -> bool:
        return self.epsilon is not None and self.epsilon <= target

    @property
    def finite(self) -> bool:
        return self.epsilon is not None and math.isfinite(self.epsilon)

    def to_json(self) -> dict[str, float | str | None] | None:
        if self.epsilon is None:
            return None
        return {"rdp": json_epsilon(self.rdp), "pld": json_epsilon(self.pld)}


def json_epsilon(epsilon: float | None) -> float | str | None:
    return "inf" if epsilon == math.inf else epsilon


def check_delta(delta: float) -> None:
    if not 1e-100 <= delta < 1:
        raise InputError(f"delta is {delta:g}. Give a value above 0 and below 1, such as 1e-5.")


def has_profile(cost: Cost, delta: float) -> bool:
    return cost.unbounded or (not cost.rho and delta >= pld.least_delta(cost))


def of_steps(steps: Steps, delta: float) -> Figure:
    return of_lottery([steps], [1.0], delta)


def of_lottery(outcomes: Sequence[Steps], chances: Sequence[float], delta: float) -> Figure:
    """Random selection: outcome i is released with chance i, and no other."""
    if any(map(shares_noise, outcomes)):
        return Figure(note=SHARED_NOISE)
    return of_costs([cost_of(steps) for steps in outcomes], chances, delta)


def of_costs(
    costs: Sequence[Cost],
    chances: Sequence[float],
    delta: float,
    *,
    profile: Callable[[Cost], Profile] = pld.profile,
) -> Figure:
    notes = []
    by_rdp = by_pld = None
    curves = [curve for cost in costs if (curve := rdp.curve(cost)) is not None]
    if len(curves) == len(costs):
        by_rdp = rdp.to_epsilon(rdp.mix(curves, chances), delta)
    else:
        notes.append("No RDP: a claimed (ε, δ) does not imply one.")
    if all(has_profile(cost, delta) for cost in costs):
        by_pld = profiles.least_epsilon([profile(cost) for cost in costs], chances, delta)
    elif any(cost.rho for cost in costs):
        notes.append("No PLD: a claimed ρ does not imply one.")
    else:
        least = max(map(pld.least_delta, costs))
        notes.append(f"No PLD: over this many steps it cannot resolve a δ below {least:.1g}.")
    if by_pld == math.inf:
        notes.append(_why_unbounded(costs, chances))
    return Figure(by_rdp, by_pld, " ".join(notes))


def _why_unbounded(costs: Sequence[Cost], chances: Sequence[float]) -> str:
    if any(cost.unbounded for cost in costs):
        return "ε is unbounded: some steps added no noise."
    floor = sum(p * profiles.claimed_delta(c.claims) for c, p in zip(costs, chances, strict=True))
    return (
        "ε is unbounded at this δ, which the claims' own δs use up. "
        f"It is finite at any δ above {round_up(floor, 3):g}."
    )


def composition_baselines(sets: Sequence[Steps], delta: float) -> dict[str, float | None]:
    """What the classic theorems give for releasing every set, from each one's (ε, δ) alone."""

    def epsilons(share: float) -> list[float]:
        found = [of_steps(steps, delta * share / len(sets)).epsilon for steps in sets]
        return [math.inf if epsilon is None else epsilon for epsilon in found]

    halves = epsilons(0.5)
    drift = sum(e * math.expm1(e) if e < 300 else math.inf for e in halves)
    spread = math.sqrt(2 * math.log(2 / delta) * sum(e * e for e in halves))
    return {"basic": round_up(sum(epsilons(1.0)), 7), "advanced": round_up(spread + drift, 7)}
