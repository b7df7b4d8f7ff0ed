"""Whether a run that is still to be trained would fit a dataset's budget."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dpmerge_core.accounting.figures import json_epsilon
from dpmerge_core.common.display import quoted, round_up, show_spent
from dpmerge_core.common.errors import InputError
from dpmerge_core.formats.rows import Row
from dpmerge_core.ledger import commands
from dpmerge_core.ledger.charges import Charge
from dpmerge_core.ledger.state import LedgerState
from dpmerge_core.portfolio import own_steps
from dpmerge_core.portfolio.metadata import parse_row
from dpmerge_core.portfolio.units import same_unit
from dpmerge_core.steps import MAX_STEPS, Run


@dataclass(frozen=True)
class Fit:
    """What `dpmerge.ledger.check` returns. `message` says it all in a sentence."""

    fits: bool
    share_before: float  # of the cap, in the fullest part that the run would touch
    share_after: float
    most_steps: int  # at the planned noise
    least_noise: float  # for the planned steps
    repeats: int  # how many such runs fit, one after another
    _caveat: str = ""

    @property
    def message(self) -> str:
        return self._verdict + self._caveat

    @property
    def _verdict(self) -> str:
        shares = (
            f"the cap's use from {show_spent(self.share_before)} to {show_spent(self.share_after)}"
        )
        verdict = f"It {'fits' if self.fits else 'does not fit'}: it would take {shares}."
        if self.fits and self.share_after > 1:
            verdict = (
                "It fits as the dataset's first release, by its PLD figure, and would close the "
                "budget to new steps."
            )
        if not self.most_steps and self.least_noise == math.inf:
            return f"{verdict} No new steps fit."
        noise = f"σ {self.least_noise:g} or more" if self.least_noise < math.inf else "no noise"
        return (
            f"{verdict} At this noise {self.most_steps:,} steps fit; for these steps, {noise} does."
        )

    def to_json(self) -> dict[str, Any]:
        figures = {k: json_epsilon(v) for k, v in vars(self).items() if not k.startswith("_")}
        return {**figures, "message": self.message}


def run_from(origin: str, **values: object) -> Run:
    """From the runs table's columns, with its checks."""
    training = parse_row(
        Row(origin, {k: str(v) for k, v in values.items() if v is not None}), "as given"
    )
    run = own_steps.resolve(origin, origin, [(origin, training)]).run
    assert run
    if math.inf in (run.rho, run.claim and run.claim.epsilon):
        raise InputError(
            f"{origin}: give a finite guarantee, or noise_multiplier 0 for a release with no noise."
        )
    return replace(run, group=training.records_per_person or 1)


def check(
    state: LedgerState,
    dataset: str,
    *,
    noise_multiplier: float,
    sample_rate: float,
    steps: int,
    sampling: str = "poisson",
    records_per_person: int | None = None,
    parts: Sequence[str] = (),
) -> Fit:
    """It reserves nothing: the budget is checked again at the export."""
    run = run_from(
        "The planned run", noise_multiplier=noise_multiplier, sample_rate=sample_rate, steps=steps,
        sampling=sampling, records_per_person=records_per_person,
    )  # fmt: skip
    found = commands.known(state, dataset)
    if found.budget is None:
        raise InputError(
            f"{quoted(found.name)} has no budget. Give it one with `dpmerge ledger register`."
        )
    if same_unit(found.budget.unit, "person") and records_per_person is None:
        raise InputError(
            f"The budget of {quoted(found.name)} is for a person. Give records_per_person (1 if "
            "each person is clipped as one)."
        )
    most = max(found.records_per_person, default=1)
    if 1 < run.group < most:
        raise InputError(
            f"An earlier release from {quoted(found.name)} had up to {most:,} records a person. "
            "Give that as records_per_person."
        )
    named = commands.parts_of(found, parts)
    accounts = [a for part, a in found.accounts.items() if not named or not part or part in named]

    def charge(**change: Any) -> Charge:
        return Charge(((replace(run, phases=(replace(run.phases[0], **change),)),),), (1.0,), {})

    undercharged = found.undercharged(run.group)

    def fits(**change: Any) -> bool:
        return not undercharged and all(account.allows(charge(**change)) for account in accounts)

    costs = [account.cost(charge()) for account in accounts]
    repeats = min(
        (a.cap - a.spent) // c if a.spent < a.cap else 0
        for a, c in zip(accounts, costs, strict=True)
    )
    clipped_as_one = (
        f" This holds only if each person is clipped as one: earlier releases had up to {most:,} "
        "records a person."
    )
    return Fit(
        fits(),
        max(account.share() for account in accounts),
        max(account.share(cost) for account, cost in zip(accounts, costs, strict=True)),
        _most_steps(lambda count: fits(steps=count)),
        _least_noise(lambda sigma: fits(noise_multiplier=sigma)),
        0 if undercharged else max(int(repeats), int(fits())),
        f" {undercharged}" if undercharged else clipped_as_one * (run.group < most),
    )


def _most_steps(fits: Callable[[int], bool]) -> int:
    low, high = 0, 1
    while high <= MAX_STEPS and fits(high):
        low, high = high, high * 4
    while high - low > 1 and high <= MAX_STEPS:
        low, high = (middle, high) if fits(middle := (low + high) // 2) else (low, middle)
    return low


def _least_noise(fits: Callable[[float], bool]) -> float:
    low, high = 0.125, 0.5
    while not fits(high):
        low, high = high, high * 4
        if high > 1e6:
            return math.inf
    while low < (middle := round_up(math.sqrt(low * high), 3)) < high:
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high
