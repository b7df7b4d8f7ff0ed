"""Warnings about single models. Each says what it does to the figure."""

import re
from collections.abc import Mapping
from dataclasses import replace

from dpmerge_core.accounting import figures
from dpmerge_core.messages import InputError, listing, quoted, show_epsilon
from dpmerge_core.portfolio import seeds
from dpmerge_core.portfolio.facts import Checkpoint
from dpmerge_core.portfolio.text import key_of
from dpmerge_core.portfolio.training import Training
from dpmerge_core.portfolio.units import unit_key

_FITTED = re.compile(
    r"(^|\.)(criterion|loss\w*)\.|(^|[._])(mean|mu|std|var|scaler|centers|counts?|prior|example\w*)(_|$)"
)


def check_model(training: Training, checkpoint: Checkpoint | None) -> None:
    run, fields = training.run, training.fields
    if run is None:
        return
    if not run.claim:
        _check_claim(training)
    if checkpoint:
        _check_saved_state(training, checkpoint)
    if run.shuffled:
        if "epochs" not in fields:
            training.assumptions.append(
                "Each epoch but the last ran to its end. If some were cut short, give their number "
                "as epochs: each one begun counts."
            )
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
    if "seed" not in fields and "seed_digest" not in fields:
        training.assumptions.append("The noise was secret, and independent of every other run's.")
    elif "seed" in fields and seeds.guessable(fields["seed"]):
        training.warn(
            "guessable_seed",
            "the seed can be guessed. ε holds only against someone who does not "
            f"guess it. {seeds.RESEED}",
        )
    else:
        training.assumptions.append("The seed stays secret.")


def _check_claim(training: Training) -> None:
    fields, run = training.fields, training.run
    if "epsilon" not in fields or run is None:
        return
    delta = max(fields.get("delta", figures.DEFAULT_DELTA), 1e-100)
    figure = figures.of_steps((run,), delta)
    ours = figure.epsilon
    # An older accountant can give twice our RDP figure, and no more.
    if ours is not None and fields["epsilon"] > 2 * max(ours, figure.rdp or 0.0) + 0.1:
        training.warn(
            "claim_too_high",
            f"the claimed ε of {fields['epsilon']:g} is far above the {show_epsilon(ours)} "
            "that its "
            "metadata gives, which is the one used. If steps are missing (a resumed job, or epochs "
            "typed as steps), that figure is too small. Check them.",
        )
    # Claims are rounded, so a small shortfall is no news.
    if ours is not None and fields["epsilon"] < ours * 0.98:
        training.warn(
            "claim_too_low",
            f"the claimed ε of {fields['epsilon']:g} is below the {show_epsilon(ours)} that its "
            f"training gives at δ = {delta:g}. The larger is used: do not quote the claim. "
            "(Opacus's gdp accountant is one cause: its ε is no bound.)",
        )


def _check_saved_state(training: Training, checkpoint: Checkpoint) -> None:
    run, fields = training.run, training.fields
    if run and "parent" not in fields:
        if checkpoint.resumed_from:
            training.warn(
                "unnamed_parent",
                f"its saved arguments say that it began from {quoted(checkpoint.resumed_from)}. If "
                "that saw this data and is not in the history, ε is too small: name it as parent.",
            )
        # Opacus's epoch can be one step short.
        epochs = sum(p.steps / max(1 / p.sample_rate - 1, 1) for p in run.phases)
        if run.phases and checkpoint.epochs_done > epochs + 1:
            training.warn(
                "history_conflict",
                f"its file says epoch {checkpoint.epochs_done:g}, but its steps cover about "
                f"{epochs:.0f}. A job resumed with a new engine forgets its earlier steps, "
                "and then "
                "ε is too small. Give the whole run's steps or epochs in the runs table.",
            )
        # With a history, the counter may count the parts of a split batch.
        elif "history" not in fields and checkpoint.steps_done > run.length > 0:
            training.warn(
                "history_conflict",
                f"its file says {checkpoint.steps_done:,.0f} steps, but its metadata says "
                f"{run.length:,}. If each of the file's steps added noise, ε is too small. "
                "Correct steps.",
            )
    names = [name for name in checkpoint.tensors if name not in checkpoint.running_statistics]
    if fitted := [name for name in names if _FITTED.search(name.lower())]:
        training.warn(
            "unnoised_tensor",
            f"{listing(map(quoted, fitted), 3)} will be exported, and may not be a trained weight. "
            "If it was computed from the private data (a scaler, class weights), no ε covers it. "
            "Use public values, or save the model without it.",
        )
    if any("lora_" in name for name in names) and "parent" not in fields:
        training.assumptions.append("Its frozen base never saw the private data.")


def check_frozen(trainings: list[Training], checkpoints: Mapping[str, Checkpoint]) -> None:
    """Statistics that differ between relatives were not frozen, whatever the table says."""

    def statistics(one: Training) -> dict[str, str]:
        checkpoint = checkpoints[one.name]
        return {key: checkpoint.tensors[key].digest for key in checkpoint.running_statistics}

    def related(a: Training, b: Training) -> bool:
        shared = (key for key in ("run_id", "parent") if key in a.fields)
        return a.fields.get("parent") == b.name or any(
            a.fields[k] == b.fields.get(k) for k in shared
        )

    loaded = [one for one in trainings if one.name in checkpoints]
    for one in [one for one in loaded if one.run and one.fields.get("frozen_batchnorm")]:
        ours = statistics(one)
        unlike = [
            o for o in loaded if statistics(o).keys() == ours.keys() and statistics(o) != ours
        ]
        if kin := [other.name for other in unlike if related(one, other)]:
            one.fields["frozen_batchnorm"] = False
            one.warn(
                "batchnorm",
                f"its BatchNorm statistics differ from those of {kin[0]}, so they were not frozen, "
                "and ε is unbounded. Keep BatchNorm in eval mode, or retrain with GroupNorm.",
            )
        elif unlike:
            one.warn(
                "batchnorm",
                "its BatchNorm statistics are declared frozen, but differ from another model's. "
                "Unless the two have different public bases, they saw the data and ε is void.",
            )


def common_value(trainings: list[Training], column: str) -> str | None:
    """The dataset or unit that the private models share. A mixed portfolio is refused."""
    groups: dict[str, list[tuple[str, str]]] = {}
    for training in trainings:
        stated = [training.fields.get(column)] if training.run or training.export else []
        stated += [training.export.unit] if training.export and column == "unit" else []
        for value in filter(None, stated):
            groups.setdefault(
                unit_key(value) if column == "unit" else key_of(value) or value, []
            ).append((training.name, value))
    if len(groups) > 1:
        sides = [
            f"{quoted(group[0][1])} ({listing((name for name, _ in group), 3)})"
            for group in groups.values()
        ]
        raise InputError(
            f"The models name different values for {column}: {listing(sides)}. An ε holds for one "
            f"{column}, so load them as separate portfolios, or correct the {column} column."
        )
    silent = [one.name for one in trainings if one.run and column not in one.fields]
    if column == "unit" and silent and groups.keys() - {"record"}:
        raise InputError(
            f"{listing(silent)}: no unit is stated, and another model's is "
            f"{quoted(next(iter(groups.values()))[0][1])}. "
            "DP-SGD usually clips single records, and the two do not mix. Fill in the unit column."
        )
    return next((group[0][1] for group in groups.values()), None)


def records_per_person(trainings: list[Training], unit: str | None) -> int | None:
    """It is a fact about the dataset, so the largest that any model states holds for all."""
    stated = [
        one.fields["records_per_person"] for one in trainings if "records_per_person" in one.fields
    ]
    stated += [
        run.group for one in trainings if one.export for run in one.export.steps if run.group > 1
    ]
    if unit and unit_key(unit) == "person" and max(stated, default=1) > 1:
        raise InputError(
            f"The unit {quoted(unit)} says that each person was clipped as one, and "
            "records_per_person that they "
            "were not. Set unit to what was clipped, such as 'record', or clear records_per_person."
        )
    return max(stated, default=None)
