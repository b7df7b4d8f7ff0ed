"""The installation's one SQLite file: the ledger's chain of entries, and the draws."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dpmerge_core import storage
from dpmerge_core.messages import InputError

FORMAT_VERSION = 1
START = "0" * 64
_SCHEMA = (
    "CREATE TABLE entries (number INTEGER PRIMARY KEY, body TEXT NOT NULL, hash TEXT NOT NULL)",
    # Without this, the chain would not show that its last entries are gone.
    "CREATE TABLE head (number INTEGER NOT NULL, hash TEXT NOT NULL)",
    f"INSERT INTO head VALUES (0, '{START}')",
    *(
        f"CREATE TRIGGER no_{change} BEFORE {change} ON entries "
        "BEGIN SELECT RAISE(ABORT, 'entries are append-only'); END"
        for change in ("update", "delete")
    ),
    # The run at this position of the checkpoint's history is the key's first `steps` steps.
    "CREATE TABLE ties (fingerprint TEXT, position TEXT, steps INTEGER, run_key TEXT, "
    "PRIMARY KEY (fingerprint, position, steps, run_key))",
    "CREATE INDEX by_run_key ON ties (run_key)",
    # Keys that another installation drew.
    "CREATE TABLE borrowed_keys (run_key TEXT PRIMARY KEY)",
    "CREATE TABLE draws (request TEXT PRIMARY KEY, drawn TEXT NOT NULL, "
    "first INTEGER NOT NULL, created TEXT NOT NULL)",
    "CREATE TABLE draw_runs (request TEXT, run_key TEXT, PRIMARY KEY (run_key, request))",
    "CREATE TABLE releases (fingerprint TEXT, request TEXT, PRIMARY KEY (fingerprint, request))",
    # The largest ε that an export has counted for these weights, as a model or as an ancestor.
    "CREATE TABLE epsilons (fingerprint TEXT, delta REAL, epsilon REAL NOT NULL, "
    "PRIMARY KEY (fingerprint, delta))",
    # Slow hashes of the revealed runs' seeds. They are in no entry, so no exported log has them.
    # `called` is what the table called the run.
    "CREATE TABLE seeds (digest TEXT, dataset TEXT, run_key TEXT, called TEXT NOT NULL, "
    "PRIMARY KEY (digest, dataset, run_key))",
    "CREATE INDEX seeds_by_run ON seeds (run_key)",
)


@dataclass(frozen=True)
class Entry:
    number: int
    hash: str
    body: dict[str, Any]  # always with kind, dataset and time


class Broken(InputError):
    """The chain does not hold."""


def path() -> Path:
    return storage.home() / "ledger.sqlite"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    """Other processes wait for it. An exception, or a crash, undoes all of it."""
    try:
        with closing(sqlite3.connect(path(), timeout=300, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT_VERSION:
                raise InputError(f"{path()}: a newer dpmerge wrote this. Upgrade dpmerge.")
            if version == 0:
                for statement in (*_SCHEMA, f"PRAGMA user_version = {FORMAT_VERSION}"):
                    db.execute(statement)
            yield db
            db.execute("COMMIT")
    except sqlite3.Error as error:
        raise InputError(
            f"{path()}: the ledger cannot be used ({error}). Restore it from a backup: without it, "
            "spending is forgotten and a second draw would pass for a first."
        ) from None


def _link(previous: str, number: int, body: str) -> str:
    return hashlib.sha256(f"{previous}\n{number}\n{body}".encode(errors="replace")).hexdigest()


def append(db: sqlite3.Connection, body: dict[str, Any]) -> Entry:
    number, previous = db.execute("SELECT number, hash FROM head").fetchone()
    text = json.dumps({"time": now(), **body}, separators=(",", ":"), allow_nan=False)
    entry = Entry(number + 1, _link(previous, number + 1, text), json.loads(text))
    db.execute("INSERT INTO entries VALUES (?, ?, ?)", (entry.number, text, entry.hash))
    db.execute("UPDATE head SET number = ?, hash = ?", (entry.number, entry.hash))
    return entry


def entries(db: sqlite3.Connection, after: Entry | None = None) -> list[Entry]:
    """In order, each checked against the one before. Raises Broken."""
    number, previous = (after.number, after.hash) if after else (0, START)
    found, fault = [], None
    rows = db.execute(
        "SELECT number, body, hash FROM entries WHERE number > ? ORDER BY number",
        (number or -(2**62),),
    )
    for at, text, stored in rows:
        number += 1
        if at != number:
            fault = f"entry {number} is missing"
        elif stored != _link(previous, number, text):
            fault = f"entry {number} was edited or moved"
        if fault:
            break
        found.append(Entry(number, previous := stored, json.loads(text)))
    if not fault and db.execute("SELECT number, hash FROM head").fetchall() != [(number, previous)]:
        fault = f"the entries after {number} are missing"
    if fault:
        raise Broken(f"{path()}: the ledger does not verify: {fault}. Restore it from a backup.")
    return found


def holds(db: sqlite3.Connection, entry: Entry) -> bool:
    return db.execute("SELECT hash FROM entries WHERE number = ?", (entry.number,)).fetchone() == (
        entry.hash,
    )
