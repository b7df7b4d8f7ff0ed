"""What an export would spend of its dataset's budget, and the entry that records it."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dpmerge_core import database, steps
from dpmerge_core.accounting.figures import Figure
from dpmerge_core.database import Entry
from dpmerge_core.evaluation import Evaluation
from dpmerge_core.ledger import books, keeping
from dpmerge_core.ledger.books import UNNAMED, Dataset, name_key
from dpmerge_core.ledger.charges import Charge, newly_revealed, stored_run
from dpmerge_core.merge import own_figure
from dpmerge_core.messages import InputError, Notice, listing, quoted, show_spent
from dpmerge_core.portfolio.certified import KEYED
from dpmerge_core.portfolio.units import same_unit
from dpmerge_core.portfolio.values import Model, Portfolio
from dpmerge_core.release import registry
from dpmerge_core.release.registry import Registry
from dpmerge_core.steps import Run, Steps


@dataclass(frozen=True)
class Spending:
    name: str
    dataset: Dataset | None  # None while the ledger does not know it
    charge: Charge
    keys: dict[str, str]
    over_budget: str | None = None
    doubt: Notice | None = None  # that the name is a typo

    @property
    def sentence(self) -> str:
        if self.dataset is None or self.dataset.budget is None:
            return f"It will be recorded under {quoted(self.name)}, which has no budget."
        if not any(self.charge.outcomes):
            return f"It reveals no new steps, so it costs {quoted(self.name)} nothing."
        accounts = self.dataset.accounts.values()
        touched = [a for a in accounts if self.charge.touches(a.part, a.budget.parts)]
        fullest = max(touched, key=lambda account: account.share(account.cost(self.charge)))
        before, after = fullest.share(), fullest.share(fullest.cost(self.charge))
        if after > 1 and not self.over_budget:
            return (
                f"It fits the budget of {quoted(self.name)} as the first release, and closes it to "
                "new steps."
            )
        return (
            f"It takes the cap of {quoted(self.name)} from {show_spent(before)} to "
            f"{show_spent(after)} used."
        )


def spending(evaluation: Evaluation, record: Registry, dataset: str | None) -> Spending:
    """`dataset` replaces the table's name, unless that has a budget."""
    portfolio, found = evaluation.portfolio, books.read(record.db)
    stated = found.find(portfolio.dataset or "")
    if dataset and stated and stated.budget and found.find(dataset) is not stated:
        raise InputError(
            f"These models name the dataset {quoted(stated.name)}, which has a budget. They cannot "
            "be charged to another."
        )
    name = keeping.clean(dataset or portfolio.dataset or UNNAMED, "The dataset's name")
    known, keys = found.find(name), record.run_keys(portfolio)
    name = known.name if known else name
    sets, chances = _outcomes(evaluation, record)
    keyed = [_keyed(one, keys) for one in sets]
    parts: dict[str, list[str]] = {}
    for model in _describing(portfolio, steps.union(sets)):
        assert model.run
        named, key = keeping.parts_of(known, model.fields.get("part", ())), keys[model.run.key]
        # A checkpoint that names no part may have seen them all.
        parts[key] = sorted({*named, *parts.get(key, ())}) if named and parts.get(key) != [] else []
    for run in (run for one in sets for run in one if run.key.startswith(KEYED)):
        parts[keys[run.key]] = _charged_parts(replace(run, key=keys[run.key]), known)
    fresh = tuple(_new_steps(one, known, parts) for one in keyed)
    charge = Charge(fresh, tuple(chances), {key: named for key, named in parts.items() if named})
    others = [d for d in found.datasets.values() if d is not known and d.budget]
    plan = Spending(name, known, charge, keys, doubt=_doubt(name, known, others, keyed))
    if known is None or (budget := known.budget) is None:
        return plan
    if not same_unit(budget.unit, portfolio.protected):
        raise InputError(
            f"The budget of {quoted(name)} is for one {budget.unit}, but this ε is for one "
            f"{portfolio.protected}. "
            "Set unit, or records_per_person, in the runs table."
        )
    records, before = stated_records(portfolio), known.records_per_person
    if records and before and records < max(before):
        raise InputError(
            f"An earlier release from {quoted(name)} had up to {max(before):,} records a person, "
            "and these models say "
            f"{records:,}. Give the larger records_per_person."
        )
    again = {run.key: run.length for run in keyed[0]} if len(keyed) == 1 else {}
    if records and any(fresh) and (why := known.undercharged(records, again)):
        return replace(plan, over_budget=why)
    if all(account.allows(charge) for account in known.accounts.values()):
        return plan
    plan = replace(plan, over_budget="-")
    why = (
        " A model that is known only by an (ε, δ) cannot be charged: give its σ, q and steps."
        * any(run.claim and run.claim.delta for one in fresh for run in one)
    )
    return replace(
        plan,
        over_budget=f"This export would pass the budget of ε {budget.epsilon:g}. "
        f"{plan.sentence}{why}",
    )


def _describing(portfolio: Portfolio, revealed: Steps) -> Iterator[Model]:
    """Each run's checkpoints, up to the first that holds all of its revealed steps."""
    for run in revealed:
        lengths = {m: m.run.length for m in portfolio.models if m.run and m.run.key == run.key}
        last = min(
            (length for length in lengths.values() if length >= run.length), default=run.length
        )
        yield from (model for model, length in lengths.items() if length <= last)


def _charged_parts(run: Run, known: Dataset | None) -> list[str]:
    """A certificate names no parts, but the ledger knows them of the runs that it charged."""
    run = replace(run, noise_sources=frozenset())
    earlier = reversed(known.revealed.get(run.key, []) if known else [])
    return next((sorted(parts) for old, parts in earlier if not newly_revealed(run, [old])), [])


def _new_steps(revealed: Steps, known: Dataset | None, parts: dict[str, list[str]]) -> Steps:
    """Steps that were charged to fewer parts than they are now said to touch are new again."""
    found = []
    for run in revealed:
        ours, earlier = (
            set(parts.get(run.key, ())),
            known.revealed.get(run.key, ()) if known else (),
        )
        found.append(
            newly_revealed(
                run, [old for old, theirs in earlier if not theirs or (ours and ours <= theirs)]
            )
        )
    return tuple(filter(None, found))


def stated_records(portfolio: Portfolio) -> int | None:
    return None if same_unit(portfolio.unit or "record", "person") else portfolio.records_per_person


def _outcomes(evaluation: Evaluation, record: Registry) -> tuple[list[Steps], Sequence[float]]:
    """The union of an average's steps: a one-shot or step-wise figure is never spent."""
    models, weights = evaluation.merge.chosen(evaluation.portfolio)
    if evaluation.merge.method == "rs" and len(models) > 1:
        stored = record.stored_draw(registry.request_id("rs", models, weights))
        if stored is None:
            return [model.steps for model in models], weights
        models = tuple(m for m in models if registry.fingerprint_of(m) == stored.fingerprint)
    return [steps.union(model.steps for model in models)], [1.0]


def _keyed(revealed: Steps, keys: dict[str, str]) -> Steps:
    return tuple(replace(run, key=keys[run.key], noise_sources=frozenset()) for run in revealed)


def _doubt(
    name: str, known: Dataset | None, budgeted: list[Dataset], sets: list[Steps]
) -> Notice | None:
    if known and known.budget:
        return None

    def may_be_meant(other: str) -> bool:
        alike = difflib.SequenceMatcher(None, name_key(name), name_key(other)).ratio() > 0.7
        return not other.startswith(books.DEMO) and (name == UNNAMED or (alike and not known))

    suspects = [
        other.name
        for other in budgeted
        if may_be_meant(other.name) or any(run.key in other.revealed for one in sets for run in one)
    ]
    if not suspects:
        return None
    message = (
        "This export would be charged to no budget, though the ledger has one for "
        f"{listing(map(quoted, suspects))}. "
        "If the models were trained on that data, name it as the dataset. Else it is recorded "
        f"under {quoted(name)}."
    )
    return Notice("other-dataset", message)


def enter(
    plan: Spending,
    evaluation: Evaluation,
    record: Registry,
    released: Sequence[Model],
    *,
    request: str,
    method: str,
    certified: Figure,
    override: str | None,
) -> Entry:
    """A repeated export finds its earlier entry, and spends nothing."""
    portfolio = evaluation.portfolio
    relatives = [m for m in portfolio.with_ancestors(list(released)) if m.checkpoint]
    for model in released:
        record.record(request, registry.fingerprint_of(model))
    for model in relatives:
        own = partial(own_figure, model)
        record.keep_epsilon(registry.fingerprint_of(model), own, evaluation.delta)
    record.keep_seeds(portfolio, released, name_key(plan.name))
    same = plan.dataset and plan.dataset.requests.get(
        (request, certified.epsilon, evaluation.delta)
    )
    if same and not any(plan.charge.outcomes):
        return same
    revealed = _keyed(steps.union(model.steps for model in released), plan.keys)
    return database.append(record.db, {
        "kind": "export",
        "dataset": plan.name,
        "unit": portfolio.protected,
        "records_per_person": stated_records(portfolio),
        "request": request,
        "method": method,
        "delta": evaluation.delta,
        "certified": certified.epsilon,
        "stepwise": evaluation.stepwise.epsilon,
        "override": keeping.clean(override or "", "The reason", 2000) if plan.over_budget else None,
        "fingerprints": list(map(registry.fingerprint_of, relatives)),
        "revealed": list(map(stored_run, revealed)),
        "charge": plan.charge.to_json(),
    })  # fmt: skip
