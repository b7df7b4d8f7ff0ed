"""Works out one model's own steps from all that was said about it. In doubt, the costlier."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dpmerge_core.accounting import figures
from dpmerge_core.messages import InputError, Notice, listing, show_epsilon
from dpmerge_core.portfolio import federated
from dpmerge_core.portfolio.certified import Export
from dpmerge_core.portfolio.columns import Fields
from dpmerge_core.steps import MAX_STEPS, Claim, Phase, Run, coalesce, count

_SCHEDULE = ("history", "noise_multiplier", "sample_rate", "batch_size", "steps", "epochs")
_MUST_AGREE = ("parent", "run_id", "dataset", "unit", "mechanism", "dataset_size", "seed",
               "part", "history_includes_parent", "public_only", "frozen_batchnorm")  # fmt: skip
_RUN = "(pending)"

Source = tuple[str, Fields]


@dataclass
class Training:
    """`run` is None for a model that saw only public data."""

    name: str
    fields: Fields
    run: Run | None = None
    assumptions: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    sampling_assumed: bool = False
    # The export that it is, or that it was fine-tuned from.
    export: Export | None = None

    def warn(self, code: str, message: str) -> None:
        self.notices.append(Notice(code, message))


def resolve(name: str, where: str, sources: Sequence[Source]) -> Training:
    """`sources` run from the user's own table down to the checkpoint's history."""
    training = Training(name, _combined(where, sources))
    fields = training.fields
    if fields.get("public_only"):
        if given := [key for key in (*_SCHEDULE, "epsilon", "rho") if key in fields]:
            raise InputError(
                f"{where}: public_only contradicts {listing(given)}, which describes private "
                "training. Clear one or the other."
            )
        training.assumptions.append("Trained on public data only, which gets no protection.")
    elif federated.is_federated(fields):
        training.run, notes = federated.run_of(_RUN, fields, where, sources)
        training.assumptions += notes
    elif fields.get("mechanism") == "gaussian":
        _one_shot(training, where, sources)
    elif not _dp_sgd(training, where, sources):
        _claimed(training, where)
    return training


def of_export(name: str, where: str, sources: Sequence[Source], export: Export) -> Training:
    """An export's steps are all in its certificate."""
    fields = _combined(where, sources)
    if given := [key for key in (*_SCHEDULE, "parent", "public_only") if key in fields]:
        raise InputError(
            f"{where}: its certificate lists all its steps, so clear {listing(given)}. If it was "
            "trained further, give the certificate as its parent."
        )
    note = "It is a dpmerge export, and brings all the steps that it revealed."
    return Training(name, fields, assumptions=[note], export=export)


def _combined(where: str, sources: Sequence[Source]) -> Fields:
    fields: Fields = {}
    for _, said in reversed(sources):
        fields.update(said)

    def values(key: str) -> list:
        return [said[key] for _, said in sources if key in said]

    for key in _MUST_AGREE:
        if len({str(value).casefold() for value in values(key)}) > 1:
            origins = listing(origin for origin, said in sources if key in said)
            raise InputError(f"{where}: {origins} give different values for {key}. Keep one.")
    for costlier in ("shuffle", "full"):
        if costlier in values("sampling"):
            fields["sampling"] = costlier
    for key in (
        "records_per_person",
        "microbatch_size",
        "gradient_accumulation_steps",
        "epsilon",
        "delta",
        "rho",
    ):
        if key in fields:
            fields[key] = max(values(key))
    if others := [name for name in values("optimizer") if name not in ("sgd", "dpsgd")]:
        fields["optimizer"] = others[0]
    return fields


def _one_shot(training: Training, where: str, sources: Sequence[Source]) -> None:
    fields = training.fields
    if "noise_multiplier" not in fields:
        raise InputError(f"{where}: a gaussian mechanism needs noise_multiplier. Add it.")
    if "history" in fields or any(
        fields.get(k, 1) != 1 for k in ("steps", "epochs", "sample_rate")
    ):
        raise InputError(
            f"{where}: mechanism 'gaussian' means one release of all the data, but steps, epochs, "
            "sample_rate or a history say otherwise. Clear them, or use mechanism 'dpsgd'."
        )
    sigma = min(said.get("noise_multiplier", math.inf) for _, said in sources)
    training.run = _as_run((Phase(sigma, 1.0, 1),), fields)
    training.assumptions.append("One Gaussian release, with nothing done after the noise.")


def _dp_sgd(training: Training, where: str, sources: Sequence[Source]) -> bool:
    fields = training.fields
    readings: list[tuple[str, Run, str]] = []
    for origin, said in sources:
        if "history" in said:
            readings.append((origin, _as_run(said["history"], fields), ""))
        if any(key in said for key in _SCHEDULE[1:]):
            stated = _stated(_filled_in(said, fields), fields.get("history", ()), where)
            readings += [(origin, _as_run(phases, fields), how) for phases, how in stated]
    if not readings:
        return False
    distinct = list({run: (origin, run, how) for origin, run, how in readings}.values())
    _, training.run, how = distinct[0] if len(distinct) == 1 else _costliest(training, distinct)
    training.assumptions += filter(None, [how])
    if "sampling" not in fields and any(p.sample_rate < 1 for p in training.run.phases):
        training.sampling_assumed = True
        training.assumptions.append(
            "Batches were Poisson-sampled, as Opacus does by default. The files do not say so, "
            "and shuffled batches would give a larger ε."
        )
    if (times := fields.get("gradient_accumulation_steps", 1)) > 1 and "history" not in fields:
        training.warn(
            "gradient_accumulation",
            f"its batch is taken to be {times} times the stated one, which raises ε. If the stated "
            "size already counts the accumulation, clear gradient_accumulation_steps.",
        )
    if fields.get("microbatch_size", 1) > 1:
        training.warn(
            "microbatches",
            "several records were clipped together, which doubles one record's reach. "
            "ε is computed with half the noise multiplier.",
        )
    return True


def _costliest(training: Training, readings: list[tuple[str, Run, str]]) -> tuple[str, Run, str]:
    priced = sorted(
        ((figures.of_steps((r[1],), figures.DEFAULT_DELTA).epsilon or 0.0, r) for r in readings),
        key=lambda pair: pair[0],
    )
    (low, (cheap, cheap_run, _)), (high, chosen) = priced[0], priced[-1]
    if high > low * 1.02:
        training.warn(
            "history_conflict",
            f"{chosen[0]} gives {describe(chosen[1].phases)} (ε {show_epsilon(high)}), but "
            f"{cheap} gives {describe(cheap_run.phases)} (ε {show_epsilon(low)}). The costlier is "
            "used. Check which is right: a job resumed with a new engine forgets its "
            "earlier steps.",
        )
    return chosen


def _as_run(phases: tuple[Phase, ...], fields: Fields) -> Run:
    noise = 0.5 if fields.get("microbatch_size", 1) > 1 else 1.0
    full = fields.get("sampling") == "full"
    phases = coalesce(
        Phase(p.noise_multiplier * noise, 1.0 if full else p.sample_rate, p.steps) for p in phases
    )
    return Run(_RUN, phases, shuffled=fields.get("sampling") == "shuffle")


def _filled_in(said: Fields, fields: Fields) -> Fields:
    """One source's values, with the others supplying only what it leaves open."""
    others = dict(fields)
    for pair in (("sample_rate", "batch_size"), ("steps", "epochs")):
        if any(key in said for key in pair) and (pair[0] == "steps" or "dataset_size" in fields):
            others = {key: value for key, value in others.items() if key not in pair}
    filled = {**others, **said, "sampling": fields.get("sampling")}
    # Accumulated batches share one noisy step. A stated size may be that of just one of them.
    times = fields.get("gradient_accumulation_steps", 1)
    if times > 1 and "history" not in fields:
        for key, most in (
            ("batch_size", filled.get("dataset_size", math.inf)),
            ("sample_rate", 1.0),
        ):
            if filled.get(key, math.inf) < most:
                filled[key] = min(filled[key] * times, most)
    return filled


def _stated(
    said: Fields, history: tuple[Phase, ...], where: str
) -> list[tuple[tuple[Phase, ...], str]]:
    """Each run that these values can mean, with how it was derived. Empty if any is missing."""
    sigma = said.get("noise_multiplier", min((p.noise_multiplier for p in history), default=None))
    readings: list[tuple[tuple[Phase, ...], str]] = []
    for rate, most_batches, rate_how in _rates(said, history, where):
        for steps, steps_how in _lengths(said, history, rate, most_batches):
            if sigma is None:
                continue
            if steps > MAX_STEPS:
                raise InputError(f"{where}: over {MAX_STEPS:,} steps is past the limit. Check it.")
            same_shape = history and steps == count(history) and rate == history[0].sample_rate
            # A table can only summarise a noise schedule, by one of its values.
            sigmas = [p.noise_multiplier for p in history]
            if same_shape and min(sigmas) <= sigma <= max(sigmas):
                continue
            how = " and ".join(filter(None, [rate_how, steps_how]))
            readings.append(((Phase(sigma, rate, steps),), how and f"Derived {how}, rounding up."))
            if history and steps > 1.02 * count(history) and sigma > min(sigmas):
                # The history may be the end of a resumed job, and the table its start.
                readings.append(((Phase(sigma, rate, steps - count(history)), *history), ""))
    return readings


def _rates(said: Fields, history: tuple[Phase, ...], where: str) -> list[tuple[float, int, str]]:
    """Each (q, the most batches an epoch can have had, how it was derived)."""

    def given(rate: float) -> tuple[float, int, str]:
        return rate, math.ceil(1 / rate - 1e-6), ""

    if said["sampling"] == "full":
        return [given(1.0)]
    recorded = max((p.sample_rate for p in history), default=None)
    rate = said.get("sample_rate")
    if "batch_size" not in said or "dataset_size" not in said:
        return [given(known)] if (known := rate or recorded) else []
    size, batch = said["dataset_size"], said["batch_size"]
    if batch > size:
        raise InputError(f"{where}: batch_size {batch} is above dataset_size {size}. Correct one.")
    fewest, most = size // batch, -(-size // batch)
    # Opacus samples at 1/len(loader), and the loader may or may not drop its last batch.
    derived = (1 / fewest, most, f"q = 1/{fewest} from the batch and dataset sizes")
    if rate is not None:
        return [(rate, most, "")] if rate >= 0.99 / most else [given(rate), derived]
    if recorded is not None and 1 / most - 1e-12 <= recorded <= 1 / fewest + 1e-12:
        return [given(recorded)]
    return [derived]


def _lengths(
    said: Fields, history: tuple[Phase, ...], rate: float, most: int
) -> list[tuple[int, str]]:
    """Each (T, how it was derived)."""
    steps = said.get("steps")
    if "epochs" not in said:
        return [(known, "")] if (known := steps or count(history)) else []
    epochs, fewest = said["epochs"], math.floor(1 / rate + 1e-6)
    longest = math.ceil(round(epochs * most, 6))
    if said["sampling"] == "shuffle":
        longest = math.ceil(epochs) * fewest
    # For some loader lengths, Opacus's epoch is one step short.
    shortest = math.floor(epochs * max(fewest - 1, 1))
    derived = (longest, f"{longest:,} steps from {epochs:g} epochs")
    if steps is not None:
        return [(steps, "")] if steps >= shortest else [(steps, ""), derived]
    if history and shortest <= count(history) <= max(longest, epochs * most):
        return [(count(history), "")]
    return [derived]


def _claimed(training: Training, where: str) -> None:
    fields = training.fields
    if "rho" in fields:
        training.run = Run(_RUN, rho=fields["rho"])
    elif "epsilon" in fields and ("delta" in fields or fields["epsilon"] == math.inf):
        training.run = Run(_RUN, claim=Claim(fields["epsilon"], fields.get("delta", 0.0)))
    else:
        other = (
            "delta for the claimed epsilon"
            if "epsilon" in fields
            else "a claimed epsilon and delta"
        )
        raise InputError(
            f"{where}: ε needs {_missing(fields)}. Add what is missing to the runs table or a "
            f"sidecar, or else give {other}."
        )
    doubts = {
        "sampling 'shuffle'": fields.get("sampling") == "shuffle",
        "microbatches": fields.get("microbatch_size", 1) > 1,
        "run_id": "run_id" in fields,
        "history_includes_parent": fields.get("history_includes_parent"),
        "noise_multiplier 0": fields.get("noise_multiplier") == 0,
    }
    if found := [doubt for doubt, holds in doubts.items() if holds]:
        raise InputError(
            f"{where}: a claimed guarantee cannot be trusted with {listing(found)}. "
            f"Add {_missing(fields)}."
        )
    training.assumptions.append(
        f"The claimed guarantee is taken on trust. With {_missing(fields)} it could be checked."
    )


def _missing(fields: Fields) -> str:
    has_rate = "sample_rate" in fields or {"batch_size", "dataset_size"} <= fields.keys()
    needs = {
        "noise_multiplier (σ)": "noise_multiplier" in fields,
        "sample_rate (or batch_size and dataset_size)": has_rate
        or fields.get("sampling") == "full",
        "steps (or epochs)": "steps" in fields or "epochs" in fields,
    }
    return listing(need for need, given in needs.items() if not given)


def describe(phases: tuple[Phase, ...]) -> str:
    def span(values: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{v:.4g}" for v in (min(values), max(values))))

    sigmas, rates = [p.noise_multiplier for p in phases], [p.sample_rate for p in phases]
    return f"σ {span(sigmas)}, q {span(rates)}, {count(phases):,} steps"


def describe_run(run: Run) -> str:
    if run.claim:
        return f"claimed ε {run.claim.epsilon:g} at δ {run.claim.delta:g}"
    if run.rho is not None:
        return f"claimed ρ {run.rho:g}"
    sampled = any(phase.sample_rate < 1 for phase in run.phases)
    sampling = "shuffled" if run.shuffled else "Poisson" if sampled else "no sampling"
    return f"{describe(run.phases)}, {sampling}"
