"""The installation's record of draws and releases. It outlives every workspace."""

import hashlib
import json
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from dpmerge_core import storage
from dpmerge_core.messages import InputError
from dpmerge_core.portfolio.values import Model, Portfolio

FORMAT_VERSION = 1
_SCHEMA = (
    # generation 0 is the model's own run, 1 the run before it, and so on.
    "CREATE TABLE run_keys (fingerprint TEXT, generation INTEGER, run_key TEXT, "
    "PRIMARY KEY (fingerprint, generation, run_key))",
    "CREATE TABLE draws (request TEXT PRIMARY KEY, drawn TEXT NOT NULL, "
    "first INTEGER NOT NULL, created TEXT NOT NULL)",
    "CREATE TABLE draw_runs (request TEXT, run_key TEXT, PRIMARY KEY (run_key, request))",
    "CREATE TABLE releases (request TEXT PRIMARY KEY, fingerprints TEXT NOT NULL, "
    "certificate TEXT NOT NULL, created TEXT NOT NULL)",
)


@dataclass(frozen=True)
class Draw:
    fingerprint: str
    # Only the first draw among a set of steps is covered by the lottery's ε.
    first: bool


def fingerprint_of(model: Model) -> str:
    assert model.checkpoint
    return model.checkpoint.fingerprint


def request_id(method: str, models: Sequence[Model], weights: Sequence[float]) -> str:
    """The same for the same tensors and weights, whatever their names and order."""
    pairs = sorted((fingerprint_of(m), f"{w:.9e}") for m, w in zip(models, weights, strict=True))
    return hashlib.sha256(
        json.dumps([method if len(pairs) > 1 else "", pairs]).encode()
    ).hexdigest()


@contextmanager
def opened() -> Iterator["Registry"]:
    """One transaction, which other processes wait for."""
    path = storage.home() / "releases.sqlite"
    try:
        with closing(sqlite3.connect(path, timeout=120, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT_VERSION:
                raise InputError(f"{path}: a newer dpmerge wrote this. Upgrade dpmerge.")
            if version == 0:
                for statement in (*_SCHEMA, f"PRAGMA user_version = {FORMAT_VERSION}"):
                    db.execute(statement)
            yield Registry(db)
            db.execute("COMMIT")
    except sqlite3.Error as error:
        raise InputError(
            f"{path}: the record of draws cannot be used ({error}). Restore it from a backup: "
            "without it, a second draw would pass for a first."
        ) from None


class Registry:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def _known_keys(self, portfolio: Portfolio) -> dict[str, set[str]]:
        """For each of the portfolio's runs, the stored keys that some fingerprint ties it to."""
        known: dict[str, set[str]] = {}
        for fingerprint, generation, run in _anchors(portfolio):
            rows = self._db.execute(
                "SELECT run_key FROM run_keys WHERE fingerprint = ? AND generation = ?",
                (fingerprint, generation),
            )
            known.setdefault(run, set()).update(key for (key,) in rows)
        return known

    def run_keys(self, portfolio: Portfolio) -> dict[str, str]:
        """A lasting random key for each run that has, or leads to, a checkpoint."""
        keys: dict[str, str] = {}
        for run, known in self._known_keys(portfolio).items():
            # Runs that are separate here stay separate, whatever an earlier table said.
            keys[run] = min(known - set(keys.values()), default=None) or secrets.token_hex(16)
        self._db.executemany(
            "INSERT OR IGNORE INTO run_keys VALUES (?, ?, ?)",
            [
                (fingerprint, generation, keys[run])
                for fingerprint, generation, run in _anchors(portfolio)
            ],
        )
        return keys

    def stored_draw(self, request: str) -> Draw | None:
        row = self._db.execute(
            "SELECT drawn, first FROM draws WHERE request = ?", (request,)
        ).fetchone()
        return Draw(row[0], bool(row[1])) if row else None

    def _keys_of(self, portfolio: Portfolio, models: Sequence[Model]) -> set[str]:
        known = self._known_keys(portfolio)
        return {key for model in models for run in model.steps for key in known.get(run.key, ())}

    def drawn_among(self, portfolio: Portfolio, models: Sequence[Model]) -> bool:
        """Whether an earlier draw involved any of these models' steps."""
        return any(
            self._db.execute("SELECT 1 FROM draw_runs WHERE run_key = ?", (key,)).fetchone()
            for key in self._keys_of(portfolio, models)
        )

    def draw(self, portfolio: Portfolio, models: Sequence[Model], chances: Sequence[float]) -> Draw:
        request = request_id("rs", models, chances)
        if stored := self.stored_draw(request):
            return stored
        self.run_keys(portfolio)
        drawn = secrets.SystemRandom().choices(models, chances)[0]
        draw = Draw(fingerprint_of(drawn), not self.drawn_among(portfolio, models))
        self._db.execute(
            "INSERT INTO draws VALUES (?, ?, ?, ?)", (request, draw.fingerprint, draw.first, now())
        )
        self._db.executemany(
            "INSERT INTO draw_runs VALUES (?, ?)",
            [(request, key) for key in self._keys_of(portfolio, models)],
        )
        return draw

    def released(self, portfolio: Portfolio, other_than: str) -> list[Model]:
        """The portfolio's models that other exports have revealed."""
        rows = self._db.execute(
            "SELECT fingerprints FROM releases WHERE request != ?", (other_than,)
        )
        seen = {fingerprint for (listed,) in rows for fingerprint in json.loads(listed)}
        return [m for m in portfolio.models if m.checkpoint and m.checkpoint.fingerprint in seen]

    def record(self, request: str, revealed: Sequence[Model], certificate: object) -> None:
        fingerprints = json.dumps([fingerprint_of(model) for model in revealed])
        self._db.execute(
            "INSERT OR IGNORE INTO releases VALUES (?, ?, ?, ?)",
            (request, fingerprints, json.dumps(certificate), now()),
        )


def _anchors(portfolio: Portfolio) -> Iterator[tuple[str, int, str]]:
    for model in portfolio.models:
        for generation, run in enumerate(reversed(model.steps) if model.checkpoint else ()):
            yield fingerprint_of(model), generation, run.key


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
