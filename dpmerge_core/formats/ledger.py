"""The ledger's entries, which form its chain, and the facts that it keeps beside them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal

import pydantic
from pydantic import Field

from dpmerge_core.formats.runs import StoredRun
from dpmerge_core.formats.stored import Epsilon, Stored

# Of the log that `ledger show --json` prints. The file's own version is its last migration.
LOG_VERSION = 1


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float
    unit: str
    order: float
    parts: tuple[str, ...] = ()
    # Earlier releases that are known only by an (ε, δ).
    earlier_epsilon: float = 0.0
    earlier_delta: float = 0.0


class StoredCharge(Stored):
    outcomes: tuple[tuple[StoredRun, ...], ...]  # the new steps of each
    chances: tuple[float, ...]
    parts: dict[str, tuple[str, ...]]  # by run key
    rdp: dict[str, tuple[Epsilon, ...]]  # by part, so that no later accountant changes it


class Receipt(Stored):
    """Steps that were paid for, counted back from a checkpoint or from a certificate's run."""

    holder: str  # the checkpoint's fingerprint, or the run's key
    file: str | None = None  # what the checkpoint was called, for messages only
    back: int = 0  # the steps between the last of these and the holder
    run: StoredRun  # these steps
    start: int = 0  # the steps of their run that came before them
    parts: tuple[str, ...] = ()  # none is all


class _Body(Stored):
    time: str = Field(default_factory=now)
    dataset: str


class BudgetEntry(_Body):
    kind: Literal["budget"] = "budget"
    budget: Budget
    reason: str | None


class PartsEntry(_Body):
    kind: Literal["parts"] = "parts"
    parts: tuple[str, ...]


class CorrectionEntry(_Body):
    kind: Literal["correction"] = "correction"
    corrects: int
    void: bool
    reason: str


class TrainingEntry(_Body):
    kind: Literal["training"] = "training"
    run: StoredRun
    fingerprint: str


class OutsideEntry(_Body):
    kind: Literal["outside"] = "outside"
    note: str
    unit: str
    revealed: tuple[StoredRun]
    charge: StoredCharge


class ExportEntry(_Body):
    kind: Literal["export"] = "export"
    unit: str
    records_per_person: int | None
    request: str
    method: Literal["lc", "rs", "single"]
    delta: float
    certified: float
    stepwise: float | None
    override: str | None
    fingerprints: tuple[str, ...]  # of the released models and their ancestors
    revealed: tuple[StoredRun, ...]  # as the certificate has them
    charge: StoredCharge
    # Version 1 has none of these: its keys do not each name one run, and it has Credit facts.
    salt: str | None = None  # from which the certificate's keys are derived
    receipts: tuple[Receipt, ...] = ()
    released_outcome: int = 0  # of the charge
    models: str = ""  # what was released, in words


Body = BudgetEntry | PartsEntry | CorrectionEntry | TrainingEntry | OutsideEntry | ExportEntry


@dataclass(frozen=True)
class Entry:
    number: int
    hash: str
    body: Body
    text: str  # the body as it was hashed


class Draw(Stored):
    kind: Literal["draw"] = "draw"
    time: str = Field(default_factory=now)
    request: str
    drawn: str  # a fingerprint
    inputs: tuple[str, ...]  # fingerprints, and the keys of certificates' runs
    first: bool  # whether no earlier draw was among these models
    earlier: tuple[str, ...] = ()  # the requests of those that were


class Released(Stored):
    """Weights that an export revealed: one of its models, or their average."""

    kind: Literal["released"] = "released"
    fingerprint: str
    request: str


class CountedEpsilon(Stored):
    """What an export counted for these weights, as a model, an ancestor or the average."""

    kind: Literal["epsilon"] = "epsilon"
    fingerprint: str
    delta: float
    epsilon: Epsilon


class Seed(Stored):
    """A revealed run's seed, as a slow hash."""

    kind: Literal["seed"] = "seed"
    digest: str
    dataset: str  # as `name_key` gives it
    run: StoredRun  # under its certificate's key
    checkpoint: str | None  # a fingerprint, which is `back` steps after the run's last
    back: int = 0
    origin: str  # equal for exports whose tables showed them to be of one run
    declared_run_id: str | None  # as `label_of` gives it
    recorded: bool  # whether the recorder drew that run_id


class Credit(Stored):
    """A receipt for a version 1 entry, whose own text cannot change."""

    kind: Literal["credit"] = "credit"
    entry: int
    dataset: str
    receipt: Receipt


# No fact is in the chain or the log: seeds must stay out of what people pass around.
Fact = Draw | Released | CountedEpsilon | Seed | Credit

_LAZY = pydantic.ConfigDict(defer_build=True)
BODY = pydantic.TypeAdapter[Body](Annotated[Body, Field(discriminator="kind")], config=_LAZY)
FACT = pydantic.TypeAdapter[Fact](Annotated[Fact, Field(discriminator="kind")], config=_LAZY)
