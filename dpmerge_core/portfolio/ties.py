"""The installation's record of which checkpoints hold which steps, under lasting run keys."""

import hashlib
import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from dpmerge_core.steps import Run, Steps

LAST = "last"
# An average's runs have no order, so a position would name none of them.
UNORDERED = "unordered"


@dataclass(frozen=True)
class Place:
    """A run in a checkpoint's history."""

    fingerprint: str
    position: str
    run: Run


def places(fingerprint: str, steps: Steps, inherited: Collection[str] = ()) -> Iterator[Place]:
    """Tables can cut one history into runs in several ways, or misstate it. So the position of
    any run but the last holds only while every run keeps its size."""
    unordered = inherited if len(inherited) > 1 else ()
    sizes = [sorted(_size(run) for run in steps if run.key in unordered)]
    sizes.append([_size(run) for run in steps if run.key not in unordered])
    shape = hashlib.sha256(json.dumps(sizes).encode()).hexdigest()
    for back, run in enumerate(reversed(steps)):
        position = f"{back} {shape}" if back else LAST
        yield Place(fingerprint, UNORDERED if run.key in unordered else position, run)


def _size(run: Run) -> list[float]:
    claim = [run.claim.epsilon, run.claim.delta] if run.claim else []
    return [float(size) for size in (run.length, run.rho or 0, *claim)]


def keys_at(db: sqlite3.Connection, place: Place) -> list[str]:
    """The stored keys whose first steps are exactly this run's."""
    if place.position == UNORDERED:
        return []
    query = "SELECT run_key FROM ties WHERE fingerprint = ? AND position = ? AND steps = ?"
    rows = db.execute(query, (place.fingerprint, place.position, place.run.length))
    return [key for (key,) in rows]


def last_keys(db: sqlite3.Connection, fingerprint: str) -> list[tuple[str, int]]:
    """Each key that this checkpoint's own run has had, and its steps under that key."""
    query = "SELECT run_key, steps FROM ties WHERE fingerprint = ? AND position = ?"
    return db.execute(query, (fingerprint, LAST)).fetchall()


def keys_in(db: sqlite3.Connection, fingerprint: str) -> set[str]:
    """Every key that this checkpoint was tied to, however its history was cut."""
    query = "SELECT run_key FROM ties WHERE fingerprint = ?"
    return {key for (key,) in db.execute(query, (fingerprint,))}


def with_relatives(db: sqlite3.Connection, keys: Iterable[str]) -> set[str]:
    """These keys and all others of their histories. Steps in doubt get a second key."""
    query = "SELECT DISTINCT fingerprint FROM ties WHERE run_key = ? AND position != ?"
    found, seen = set(keys), set()
    waiting = list(found)
    while waiting:
        for (fingerprint,) in db.execute(query, (waiting.pop(), UNORDERED)).fetchall():
            if fingerprint not in seen:
                seen.add(fingerprint)
                waiting += (new := keys_in(db, fingerprint) - found)
                found |= new
    return found


def continues(db: sqlite3.Connection, key: str, tied: int, length: int) -> bool:
    """Whether a run of `length` steps may have `key`, which is known to name its first `tied`."""
    if tied >= length:
        return True
    # The installation that drew the key may have continued it, unseen from here.
    if db.execute("SELECT 1 FROM borrowed_keys WHERE run_key = ?", (key,)).fetchone():
        return False
    (longest,) = db.execute("SELECT max(steps) FROM ties WHERE run_key = ?", (key,)).fetchone()
    return bool(tied >= longest)


def keep(db: sqlite3.Connection, place: Place, key: str, *, certified: bool = False) -> None:
    if certified and not db.execute("SELECT 1 FROM ties WHERE run_key = ?", (key,)).fetchone():
        db.execute("INSERT INTO borrowed_keys VALUES (?)", (key,))
    row = (place.fingerprint, place.position, place.run.length, key)
    db.execute("INSERT OR IGNORE INTO ties VALUES (?, ?, ?, ?)", row)
