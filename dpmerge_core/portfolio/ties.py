"""The installation's record of which checkpoints hold which steps, under lasting run keys."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from dpmerge_core.steps import Run, Steps

# In place of a position: an average's runs have no order.
UNORDERED = -1


@dataclass(frozen=True)
class Place:
    """A run in a checkpoint's history: the `run.length` steps before the last `after`.

    Tables can cut one history into runs in several ways, so counting runs would name no steps.
    """

    fingerprint: str
    after: int
    run: Run


def places(fingerprint: str, steps: Steps, inherited: Collection[str] = ()) -> Iterator[Place]:
    after = 0
    for run in reversed(steps):
        unordered = run.key in inherited and len(inherited) > 1
        yield Place(fingerprint, UNORDERED if unordered else after, run)
        after += max(run.length, 1)


def keys_at(db: sqlite3.Connection, place: Place) -> list[str]:
    """The stored keys whose first steps are exactly this run's."""
    if place.after == UNORDERED:
        return []
    query = "SELECT run_key FROM ties WHERE fingerprint = ? AND steps_after = ? AND steps = ?"
    return [key for (key,) in db.execute(query, (place.fingerprint, place.after, place.run.length))]


def keys_in(db: sqlite3.Connection, fingerprint: str, *, unordered: bool) -> set[str]:
    """Every key that this checkpoint was tied to, however its history was cut."""
    query = "SELECT run_key FROM ties WHERE fingerprint = ? AND (? OR steps_after != ?)"
    return {key for (key,) in db.execute(query, (fingerprint, unordered, UNORDERED))}


def last_keys(db: sqlite3.Connection, fingerprint: str) -> set[str]:
    query = "SELECT run_key FROM ties WHERE fingerprint = ? AND steps_after = 0"
    return {key for (key,) in db.execute(query, (fingerprint,))}


def with_relatives(db: sqlite3.Connection, keys: Iterable[str]) -> set[str]:
    """These keys and all others of their histories. Steps in doubt get a second key."""
    query = "SELECT DISTINCT fingerprint FROM ties WHERE run_key = ? AND steps_after != ?"
    found, seen = set(keys), set()
    waiting = list(found)
    while waiting:
        for (fingerprint,) in db.execute(query, (waiting.pop(), UNORDERED)).fetchall():
            if fingerprint not in seen:
                seen.add(fingerprint)
                waiting += (new := keys_in(db, fingerprint, unordered=False) - found)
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


def keep(db: sqlite3.Connection, place: Place, key: str, *, certified: bool) -> None:
    if certified and not db.execute("SELECT 1 FROM ties WHERE run_key = ?", (key,)).fetchone():
        db.execute("INSERT INTO borrowed_keys VALUES (?)", (key,))
    row = (place.fingerprint, place.after, place.run.length, key)
    db.execute("INSERT OR IGNORE INTO ties VALUES (?, ?, ?, ?)", row)
