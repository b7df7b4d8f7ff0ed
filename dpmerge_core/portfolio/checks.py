"""Warnings about single models. Each says what it does to the figure."""

from dataclasses import replace

from dpmerge_core.accounting import figures
from dpmerge_core.messages import InputError, listing, quoted, show_epsilon
from dpmerge_core.portfolio.facts import Checkpoint
from dpmerge_core.portfolio.text import key_of
from dpmerge_core.portfolio.training import Training

RESEED = (
    "To retrain, seed only the initial weights, then call torch.seed() before training, "
    "which reseeds from the operating system."
)
_RECORD = frozenset({"record", "records", "example", "sample", "row", "recordlevel"})


def check_model(training: Training, checkpoint: Checkpoint | None) -> None:
    run, fields = training.run, training.fields
    if run is None:
        return
    if run.phases:
        _check_claim(training)
    if run.shuffled:
        ours, poisson = (
            show_epsilon(figures.of_steps((r,), figures.DEFAULT_DELTA).epsilon)
            for r in (run, replace(run, shuffled=False))
        )
        training.warn(
            "shuffled_batches",
            f"shuffled batches earn no credit for sampling, so ε is {ours} at δ = 1e-5. The "
            f"Poisson figure, {poisson}, is commonly reported, not a guarantee. Retrain with "
            "Poisson sampling to earn it.",
        )
    if checkpoint and checkpoint.running_statistics:
        if fields.get("frozen_batchnorm"):
            training.assumptions.append("Its BatchNorm statistics never saw the private data.")
        else:
            training.warn(
                "batchnorm",
                f"{quoted(checkpoint.running_statistics[0])} is a BatchNorm statistic, which is "
                "computed without noise, so ε is unbounded. If the statistics come from public "
                "data and stayed frozen, set frozen_batchnorm to yes. Else retrain with GroupNorm.",
            )
    if "seed" not in fields:
        training.assumptions.append("The noise was secret, and independent of every other run's.")
    elif _guessable(fields["seed"]):
        training.warn(
            "guessable_seed",
            "the seed can be guessed. ε holds only against someone who does not "
            f"guess it. {RESEED}",
        )
    else:
        training.assumptions.append("The seed stays secret.")


def _guessable(seed: str) -> bool:
    """Small numbers, dates, timestamps and words."""
    return len(seed) <= 10 or len(set(seed)) <= 3


def _check_claim(training: Training) -> None:
    fields, run = training.fields, training.run
    if "epsilon" not in fields or run is None:
        return
    delta = max(fields.get("delta", figures.DEFAULT_DELTA), 1e-100)
    ours = figures.of_steps((run,), delta).epsilon
    # Claims are rounded, so a small shortfall is no news.
    if ours is not None and fields["epsilon"] < ours * 0.98:
        training.warn(
            "claim_too_low",
            f"the claimed ε of {fields['epsilon']:g} is below the {show_epsilon(ours)} that its "
            f"training gives at δ = {delta:g}. The larger is used: do not quote the claim. "
            "(Opacus's gdp accountant is one cause: its ε is no bound.)",
        )


def common_value(trainings: list[Training], column: str) -> str | None:
    """The dataset or unit that the private models share. A mixed portfolio is refused."""
    groups: dict[str, list[Training]] = {}
    for training in trainings:
        if training.run and column in training.fields:
            key = key_of(training.fields[column]) or training.fields[column]
            groups.setdefault("record" if key in _RECORD else key, []).append(training)
    if len(groups) > 1:
        sides = [
            f"{quoted(group[0].fields[column])} ({listing((t.name for t in group), 3)})"
            for group in groups.values()
        ]
        raise InputError(
            f"The models name different values for {column}: {listing(sides)}. An ε holds for one "
            f"{column}, so load them as separate portfolios, or correct the {column} column."
        )
    return next((group[0].fields[column] for group in groups.values()), None)
