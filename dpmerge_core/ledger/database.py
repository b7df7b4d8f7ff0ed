"""What SQLite and PostgreSQL share: the tables' version, and the words for a ledger that fails."""

import threading

import sqlalchemy as sa

from dpmerge_core.common.errors import InputError
from dpmerge_core.ledger import schema

WAIT_SECONDS = 60
DAMAGED = (
    "Restore it from a backup, then record again what was released since. Without it, spending is "
    "forgotten, and a second draw would pass for a first."
)
# Alembic keeps the running migration in module globals.
upgrading = threading.Lock()


def unusable(place: object, cause: object, fix: str = DAMAGED) -> InputError:
    return InputError(f"{place}: the ledger cannot be used ({cause}). {fix}")


def revision(place: object, connection: sa.Connection) -> str:
    found = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    if found not in [str(number + 1) for number in range(int(schema.REVISION))]:
        raise unusable(place, "a newer dpmerge wrote it", "Upgrade dpmerge.")
    return str(found)
