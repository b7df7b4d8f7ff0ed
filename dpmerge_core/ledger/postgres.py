"""Opens an organisation's ledger on PostgreSQL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import sqlalchemy as sa

from dpmerge_core.common.errors import InputError
from dpmerge_core.ledger import database, migrations, schema
from dpmerge_core.ledger.database import unusable

VARIABLE = "DPMERGE_DATABASE_URL"
_AWAY = (
    "Nothing can be exported or recorded until it answers. Your files and answers are kept, and "
    "repeating an export never charges it twice."
)
_FIXES = {
    "42501": "Let this database user read and write dpmerge's tables.",
    "55P03": "Another program has it locked. Let that finish, and try again.",
    "42P01": database.DAMAGED,
}
_CREATING = int.from_bytes(b"dpmerge")  # an advisory lock


@dataclass(frozen=True)
class Server:
    url: sa.URL

    @classmethod
    def at(cls, address: str) -> "Server":
        """No message repeats the address, which may hold a password."""
        try:
            url = sa.make_url(address.strip())
        except (sa.exc.ArgumentError, ValueError):
            url = None
        kinds = ("postgres", "postgresql")
        if url is None or url.get_backend_name() not in kinds or "@" in (url.host or ""):
            raise InputError(
                f"{VARIABLE} must look like postgresql://user:password@host:5432/database. Write "
                "an @ in the password as %40."
            )
        if not find_spec("psycopg"):
            raise InputError(f'{VARIABLE} needs a driver. In a clone, run pip install ".[team]".')
        return cls(url.set(drivername="postgresql+psycopg"))

    def __str__(self) -> str:
        port = f":{self.url.port}" if self.url.port else ""
        return f"postgresql://{self.url.host or ''}{port}/{self.url.database or ''}"

    __repr__ = __str__


@contextmanager
def transaction(server: Server, *, write: bool) -> Iterator[sa.Connection]:
    """Writers wait for one another, and readers for none. An exception or a crash undoes it all."""
    try:
        with _engine(server).connect() as connection:
            # A reader sees one moment. A writer must see all that came before its lock.
            level = "READ COMMITTED" if write else "REPEATABLE READ"
            with connection.execution_options(isolation_level=level).begin():
                if write:
                    connection.exec_driver_sql(
                        f"SET LOCAL lock_timeout = {int(database.WAIT_SECONDS * 1000)}; "
                        # Or a laptop that closes its lid would keep everyone else out.
                        "SET LOCAL idle_in_transaction_session_timeout = '10min'; "
                        # Files are written once this commits, so it has to be on disk by then.
                        "SELECT set_config('synchronous_commit', 'on', true) "
                        "WHERE current_setting('synchronous_commit') = 'off'; "
                        "LOCK TABLE head IN EXCLUSIVE MODE"
                    )
                database.revision(server, connection)
                yield connection
    except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
        cause = getattr(error, "orig", error)
        fix = _FIXES.get(getattr(cause, "sqlstate", None) or "", _AWAY)
        raise unusable(server, str(cause).partition("\n")[0], fix) from None


@cache
def _engine(server: Server) -> sa.Engine:
    """The tables are made once a process, so that any which vanish later count as damage."""
    options = {"connect_timeout": "5", "tcp_user_timeout": "30000", "client_encoding": "utf8"}
    url = server.url.update_query_dict(options | dict(server.url.query))
    engine = sa.create_engine(url, pool_pre_ping=True, isolation_level="READ COMMITTED")
    try:
        with database.upgrading, engine.begin() as connection:
            _prepare(server, connection)
    finally:
        engine.dispose()
    if hasattr(os, "register_at_fork"):
        # A child that spoke on its parent's connection would be inside its parent's transaction.
        os.register_at_fork(after_in_child=lambda: engine.dispose(close=False))
    return engine


def _prepare(server: Server, connection: sa.Connection) -> None:
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATING)))
    tables = set(sa.inspect(connection).get_table_names())
    ours = {"alembic_version", *schema.metadata.tables}
    if tables & ours and not tables >= ours:
        raise unusable(
            server, "it has other tables of the same names, or lacks some of its own",
            "Give dpmerge a database of its own, or restore a backup into an empty one.",
        )  # fmt: skip
    if not tables & ours or database.revision(server, connection) != schema.REVISION:
        migrations.upgrade(connection, from_version_1=False)
