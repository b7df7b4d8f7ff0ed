"""Each dataset's standing, which follows from the entries alone."""

import sqlite3
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dpmerge_core import database
from dpmerge_core.accounting import figures
from dpmerge_core.accounting.figures import Figure
from dpmerge_core.database import Entry
from dpmerge_core.ledger.budget import Account, Budget
from dpmerge_core.ledger.charges import ALL_PARTS, Charge, charge_from_json
from dpmerge_core.messages import quoted
from dpmerge_core.portfolio.certified import run_from_json
from dpmerge_core.steps import Run, is_prefix

UNNAMED = "(unnamed dataset)"
# The demos' datasets have names that begin with this, so that they spend no real budget.
DEMO = "dpmerge demo"


def name_key(name: str) -> str:
    """Letter case, spaces, hyphens and underscores do not make another dataset."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(char for char in folded if not (char.isspace() or char in "-_"))


@dataclass
class Dataset:
    name: str
    entries: list[Entry] = field(default_factory=list)
    budget: Budget | None = None
    accounts: dict[str, Account] = field(default_factory=dict)
    charges: dict[int, Charge] = field(default_factory=dict)  # of the entries that still count
    shares: dict[int, float] = field(
        default_factory=dict
    )  # of the fullest part, after each of them
    # By key: each run as far as it was revealed, and the parts that it was charged to.
    revealed: dict[str, list[tuple[Run, set[str]]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    requests: dict[tuple[str, float | None, float], Entry] = field(default_factory=dict)
    # The records a person that each revealed (run key, length) was charged for, where stated.
    groups: dict[tuple[str, int], int] = field(default_factory=dict)
    voided: set[int] = field(default_factory=set)
    _registered_at: int = 0

    def apply(self, entry: Entry) -> None:
        body = entry.body
        self.entries.append(entry)
        if body["kind"] == "budget":
            self.name, self._registered_at = body["dataset"], entry.number
            self.budget = Budget(**{**body["budget"], "parts": tuple(body["budget"]["parts"])})
            self._settle()
        elif body["kind"] == "parts" and self.budget:
            self.budget = replace(self.budget, parts=(*self.budget.parts, *body["parts"]))
            self._settle()
        elif body["kind"] == "correction" and body["void"]:
            self.voided.add(body["corrects"])
            if withdrawn := self.charges.pop(body["corrects"], None):
                for run in withdrawn.outcomes[0]:
                    self.groups.pop((run.key, run.length), None)
            self._settle()
        elif body["kind"] in ("export", "outside"):
            self.charges[entry.number] = charge_from_json(body["charge"])
            self._spend(entry.number)
            if body["kind"] == "export":
                self._reveal(entry)
            else:
                # Here 1 can mean that the figure was for a person already.
                (run,) = self.charges[entry.number].outcomes[0]
                self.groups |= {(run.key, run.length): run.group} if run.group > 1 else {}

    def _reveal(self, entry: Entry) -> None:
        body = entry.body
        for run in map(run_from_json, body["revealed"]):
            self.revealed[run.key].append((run, set(body["charge"]["parts"].get(run.key, ()))))
            for old, _ in self.revealed[run.key] if body["records_per_person"] else ():
                if old.length <= run.length:
                    at = old.key, old.length
                    self.groups[at] = max(self.groups.get(at, 1), run.group)
        self.requests[body["request"], body["certified"], body["delta"]] = entry

    def _settle(self) -> None:
        if self.budget is None:
            return
        self.accounts = {
            part: Account(self.budget, part) for part in self.budget.parts or [ALL_PARTS]
        }
        self.shares = {}
        for account in self.accounts.values():
            for number in (number for number in self.charges if number < self._registered_at):
                account.deduct_claims(self.charges[number])
        for number in self.charges:
            self._spend(number)

    def _spend(self, number: int) -> None:
        for account in self.accounts.values():
            account.spend(self.charges[number], claims_deducted=number < self._registered_at)
        if self.accounts:
            self.shares[number] = max(account.share() for account in self.accounts.values())

    @property
    def records_per_person(self) -> set[int]:
        return set(self.groups.values())

    def undercharged(self, records: int, again: Mapping[str, int]) -> str:
        """Why the spending is too small for `records` a person, unless `again` recharges it."""
        stay = [k for (key, length), k in self.groups.items() if again.get(key, -1) < length]
        if records <= min(stay, default=records):
            return ""
        return (
            f"Earlier releases from {quoted(self.name)} were charged with records_per_person "
            f"{min(stay):,}. With {records:,}, they cost more than the ledger shows, so the budget "
            "may not hold. Exporting them again with this number corrects that."
        )

    @property
    def units(self) -> set[str]:
        return {entry.body["unit"] for entry in self.entries if entry.number in self.charges}

    def planned_total(self, delta: float, part: str = ALL_PARTS) -> Figure:
        """All the revealed steps together, had they been planned in advance. It is no guarantee."""
        registered = set(self.budget.parts if self.budget else ())
        kept: dict[str, list[Run]] = defaultdict(list)
        for entry in (entry for entry in self.entries if entry.number in self.charges):
            parts = self.charges[entry.number].parts
            for run in map(run_from_json, entry.body["revealed"]):
                named = set(parts.get(run.key, ()))
                counts = part in named or not named or not named <= registered
                if counts and not any(_covers(old, run) for old in kept[run.key]):
                    kept[run.key] = [*(old for old in kept[run.key] if not _covers(run, old)), run]
        return figures.of_steps(tuple(run for runs in kept.values() for run in runs), delta)

    def unreleased(self) -> list[Run]:
        """Logged training runs of which no checkpoint was exported."""
        out = {
            f for e in self.entries if e.body["kind"] == "export" for f in e.body["fingerprints"]
        }
        logged = [
            e.body
            for e in self.entries
            if e.body["kind"] == "training" and e.number not in self.voided
        ]
        released = {body["run"]["key"] for body in logged if body["fingerprint"] in out}
        latest = {body["run"]["key"]: body["run"] for body in logged}
        return [run_from_json(run) for key, run in latest.items() if key not in released]


def _covers(longer: Run, shorter: Run) -> bool:
    return replace(longer, phases=()) == replace(shorter, phases=()) and is_prefix(
        shorter.phases, longer.phases
    )


@dataclass
class Books:
    datasets: dict[str, Dataset] = field(default_factory=dict)
    last: Entry | None = None

    def find(self, name: str) -> Dataset | None:
        return self.datasets.get(name_key(name))

    @property
    def names(self) -> list[str]:
        return sorted((dataset.name for dataset in self.datasets.values()), key=str.casefold)


_books = Books()
_reading = threading.Lock()


def read(db: sqlite3.Connection) -> Books:
    """Only the entries since the last call are read, unless the file is another by now."""
    global _books
    with _reading:
        if _books.last and not database.holds(db, _books.last):
            _books = Books()
        try:
            for entry in database.entries(db, _books.last):
                name = entry.body["dataset"]
                _books.datasets.setdefault(name_key(name), Dataset(name)).apply(entry)
                _books.last = entry
        except BaseException:
            _books = Books()
            raise
        return _books


def current() -> Books:
    with database.transaction() as db:
        return read(db)
