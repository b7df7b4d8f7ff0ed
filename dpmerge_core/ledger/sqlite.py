"""Opens the ledger's SQLite file, upgrades it, and says what is wrong when it cannot be used."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock

from dpmerge_core.common import storage
from dpmerge_core.ledger import database, migrations, schema
from dpmerge_core.ledger.database import unusable

_INTACT = "Its entries are intact: do not replace it."
_FULL = f"Its disk is full or failing. Free some space, and try again. {_INTACT}"
_READ_ONLY = f"You need permission to read and write the file and its folder. {_INTACT}"
_LOCKED = f"Another program has it locked. Close that, or let it finish, and try again. {_INTACT}"
_FIXES = {
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_IOERR: _FULL,
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    sqlite3.SQLITE_CANTOPEN: _READ_ONLY,
    sqlite3.SQLITE_PERM: _READ_ONLY,
    sqlite3.SQLITE_BUSY: _LOCKED,
    sqlite3.SQLITE_LOCKED: _LOCKED,
}


@contextmanager
def transaction(path: Path, *, write: bool) -> Iterator[sa.Connection]:
    """Writers wait for one another, and readers for none. An exception or a crash undoes it all."""
    try:
        if not path.exists():
            _create(path)
        with _begun(path, write) as connection:
            if _revision(path, connection) == schema.REVISION:
                yield connection
                return
        _upgrade(path)
        with _begun(path, write) as connection:
            yield connection
    except (sa.exc.DBAPIError, sqlite3.Error) as error:
        cause = getattr(error, "orig", error)
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        raise unusable(path, cause, _FIXES.get(code, database.DAMAGED)) from None


def _connect(path: Path) -> sqlite3.Connection:
    # 'rw' never creates the file, so one that exists without our tables has been damaged.
    uri = f"{path.absolute().as_uri()}?mode=rw"
    return sqlite3.connect(uri, database.WAIT_SECONDS, isolation_level=None, uri=True)


@lru_cache(maxsize=16)
def _engine(path: Path) -> sa.Engine:
    return sa.create_engine("sqlite://", creator=lambda: _connect(path), poolclass=sa.NullPool)


@contextmanager
def _begun(path: Path, write: bool) -> Iterator[sa.Connection]:
    with _engine(path).begin() as connection:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
        yield connection


def _revision(path: Path, connection: sa.Connection) -> str | None:
    """None for a file of the first release, which had no migrations."""
    tables = sa.inspect(connection).get_table_names()
    if "entries" not in tables:
        raise unusable(path, "it is empty, or is no ledger")
    return database.revision(path, connection) if "alembic_version" in tables else None


@contextmanager
def _changing_files(path: Path) -> Iterator[None]:
    try:
        with database.upgrading:
            yield
    except OSError as error:
        fix = _FULL if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else _READ_ONLY
        raise unusable(path, error.strerror, fix) from None


def _create(path: Path) -> None:
    with _changing_files(path), FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            with storage.replacing(path) as scratch:
                scratch.touch()
                with _begun(scratch, write=True) as connection:
                    migrations.upgrade(connection, from_version_1=False)


def _upgrade(path: Path) -> None:
    with _changing_files(path), _begun(path, write=True) as connection:
        if (revision := _revision(path, connection)) == schema.REVISION:
            return
        entries = connection.scalar(sa.select(sa.func.count()).select_from(schema.entries))
        backup = path.with_name(f"{path.stem}-v{revision or 1}-{entries}-entries.backup")
        with storage.replacing(backup) as scratch:
            scratch.touch()
            with closing(_connect(path)) as source, closing(_connect(scratch)) as copy:
                source.backup(copy)
        try:
            migrations.upgrade(connection, from_version_1=revision is None)
        except (ValueError, LookupError, TypeError):
            raise unusable(path, "an entry was edited") from None
