"""Federated training: rounds in place of steps, and noise that the parties may share."""

import math
from collections.abc import Sequence
from dataclasses import replace

from dpmerge_core.messages import InputError, listing
from dpmerge_core.portfolio.columns import Fields
from dpmerge_core.steps import MAX_STEPS, Claim, Phase, Run

_COLUMNS = (
    "rounds", "clients", "clients_per_round", "noise_added_by", "parties", "honest_parties",
    "secure_aggregation", "secret_sampling", "max_participations",
)  # fmt: skip
_CENTRAL = ("history", "epochs", "batch_size", "steps")


def is_federated(fields: Fields) -> bool:
    return bool(fields.get("federated")) or any(key in fields for key in _COLUMNS)


def run_of(
    key: str, fields: Fields, where: str, sources: Sequence[tuple[str, Fields]]
) -> tuple[Run, list[str]]:
    """The run, with only the honest parties' noise, and what that assumes."""

    def need(*keys: str, why: str) -> None:
        if missing := [key for key in keys if key not in fields]:
            raise InputError(f"{where}: a federated model needs {listing(missing)}: {why}. Add it.")

    for column in (*_COLUMNS, "noise_multiplier", "sample_rate"):
        if len({said[column] for _, said in sources if column in said}) > 1:
            raise InputError(f"{where}: its sources give different values for {column}. Keep one.")
    need("unit", why="ε protects whatever was clipped, such as 'client'")
    if "noise_multiplier" in fields or not fields.keys() & {"rho", "epsilon"}:
        need(
            "noise_multiplier",
            "rounds",
            why="σ of each round's total noise, and their number; or else rho",
        )
        if local := [key for key in _CENTRAL if key in fields and fields[key] != fields["rounds"]]:
            raise InputError(
                f"{where}: with rounds, {listing(local)} could be the clients' own training. Clear "
                "it if noise was added once a round. If each client ran DP-SGD, clear the "
                "federated "
                "columns and give the costliest client's steps."
            )
        need("noise_added_by", why="'server' or 'parties'")
        run, notes = _rounds(key, fields, where)
    elif "rho" in fields:
        run, notes = Run(key, rho=fields["rho"]), ["The claimed ρ is taken on trust."]
    else:
        need("delta", why="it belongs to the claimed epsilon")
        run = Run(key, claim=Claim(fields["epsilon"], fields["delta"]))
        notes = ["The claimed guarantee is taken on trust."]
    if fields.get("noise_added_by") != "parties" and not fields.keys() & {
        "parties",
        "honest_parties",
    }:
        return run, [*notes, "The server is trusted: it sees the updates before their noise."]
    need(
        "parties",
        "honest_parties",
        "secure_aggregation",
        why="ε counts only the noise of those who do add it, in any round",
    )
    if fields["honest_parties"] > fields["parties"] or fields.get("noise_added_by") == "server":
        raise InputError(
            f"{where}: honest_parties, parties and noise_added_by contradict each other. "
            "Correct them."
        )
    if fields.get("secret_sampling") and not fields["secure_aggregation"]:
        raise InputError(
            f"{where}: without secure aggregation it shows who sent an update, so sampling is not "
            "secret. Clear secret_sampling."
        )
    honest, parties = counted_parties(fields), fields["parties"]
    notes.append(
        f"At least {honest} of {parties} parties added their share of the noise in every round. "
        "That is trusted, not verified."
        if fields["secure_aggregation"]
        else f"Without secure aggregation each update is seen alone, so only 1 of the {parties} "
        "shares of the noise counts."
    )
    return with_noise_share(run, honest / parties), notes


def counted_parties(fields: Fields) -> int:
    return fields["honest_parties"] if fields["secure_aggregation"] else 1


def with_noise_share(run: Run, share: float) -> Run:
    """The run with its noise's variance times `share`."""
    if run.rho is not None:
        return replace(run, rho=run.rho / share if share else math.inf)
    if run.claim:
        # An (ε, δ) says nothing about the same mechanism with less noise.
        return run if share >= 1 else replace(run, claim=Claim(math.inf, 0.0))
    scaled = (
        replace(p, noise_multiplier=p.noise_multiplier * math.sqrt(share)) for p in run.phases
    )
    return replace(run, phases=tuple(scaled))


def _rounds(key: str, fields: Fields, where: str) -> tuple[Run, list[str]]:
    sigma, rounds = fields["noise_multiplier"], fields["rounds"]
    if rounds > MAX_STEPS:
        raise InputError(f"{where}: over {MAX_STEPS:,} rounds is past the limit. Check it.")
    if "max_participations" in fields and fields.get("history_includes_parent"):
        raise InputError(
            f"{where}: max_participations cannot be split between a model and its parent. Give its "
            "own rounds, and clear history_includes_parent."
        )
    if not fields.get("secret_sampling"):
        taken = min(rounds, fields.get("max_participations") or rounds)
        note = (
            "Whoever knows who was sampled gains nothing from sampling, so each client is charged "
            f"for {taken:,} rounds. "
            "If nobody can know, set secret_sampling."
        )
        return Run(key, (Phase(sigma, 1.0, taken),)), [note]
    rates = [fields["sample_rate"]] if "sample_rate" in fields else []
    if fields.keys() >= {"clients", "clients_per_round"}:
        rates.append(min(fields["clients_per_round"] / fields["clients"], 1.0))
    if not rates or fields.get("sampling") != "poisson":
        raise InputError(
            f"{where}: secret_sampling needs sampling 'poisson', and sample_rate or clients and "
            "clients_per_round. A fixed number of clients a round earns no credit: clear "
            "secret_sampling."
        )
    note = (
        "Clients were Poisson-sampled. The figure does not hold against anyone who knows who was, "
        "such as the server."
    )
    return Run(key, (Phase(sigma, max(rates), rounds),)), [note]
