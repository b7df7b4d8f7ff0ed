"""The tables of the first release."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "1", None


def upgrade() -> None:
    op.create_table(
        "entries",
        sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("hash", sa.Text, nullable=False),
    )
    head = op.create_table(
        "head",
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("hash", sa.Text, nullable=False),
    )
    op.bulk_insert(head, [{"number": 0, "hash": "0" * 64}])
    refuse = "BEGIN SELECT RAISE(ABORT, 'entries are append-only'); END"
    changes = ["update", "delete"]
    if op.get_bind().dialect.name == "postgresql":
        op.execute(
            "CREATE OR REPLACE FUNCTION append_only() RETURNS trigger LANGUAGE plpgsql "
            "AS $$ BEGIN RAISE 'entries are append-only'; END $$"
        )
        refuse, changes = "EXECUTE FUNCTION append_only()", [*changes, "truncate"]
    for change in changes:
        op.execute(f"CREATE TRIGGER no_{change} BEFORE {change} ON entries {refuse}")
    for table in (
        "ties (fingerprint TEXT, position TEXT, steps INTEGER, run_key TEXT)",
        "borrowed_keys (run_key TEXT)",
        "draws (request TEXT, drawn TEXT, first INTEGER, created TEXT)",
        "draw_runs (request TEXT, run_key TEXT)",
        "releases (fingerprint TEXT, request TEXT)",
        "epsilons (fingerprint TEXT, delta REAL, epsilon REAL)",
        "seeds (digest TEXT, dataset TEXT, run_key TEXT, called TEXT)",
    ):
        op.execute(f"CREATE TABLE {table}")
