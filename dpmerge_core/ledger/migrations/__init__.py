"""Alembic's migrations. Each is written against the data of its day, and never changes."""

from pathlib import Path

from sqlalchemy import Connection


def upgrade(connection: Connection, *, from_version_1: bool) -> None:
    """Runs inside the caller's transaction, so a failure leaves the file as it was."""
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    if from_version_1:
        # It has the first migration's tables, but Alembic did not make them.
        command.stamp(config, "1")
    command.upgrade(config, "head")
