"""Processes that share a database, Job results that are held back, stored logs, and expiry."""

import time

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def _index_where_set(name: str, table: str, column: str) -> None:
    is_set = sa.text(f"{column} IS NOT NULL")
    op.create_index(name, table, [column], sqlite_where=is_set, postgresql_where=is_set)


def upgrade() -> None:
    op.create_table(
        "members",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("profile", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_members"),
    )
    op.add_column("shards", sa.Column("place", sa.Text()))
    op.add_column("shards", sa.Column("changed_at", sa.Double()))
    op.add_column("configurations", sa.Column("used_at", sa.Double()))
    op.execute(sa.text("UPDATE configurations SET used_at = :now").bindparams(now=time.time()))
    op.add_column("runs", sa.Column("failure_kind", sa.Text()))
    _index_where_set("ix_runs_finished", "runs", "finished_at")
    for column in (
        sa.Column("trouble", sa.Text()),
        sa.Column("verdict", sa.Text()),
        sa.Column("verdict_due_at", sa.Double()),
        sa.Column("kept_until", sa.Double()),
        sa.Column("needs_log", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("log_tail", sa.Text()),
    ):
        op.add_column("attempts", column)
    op.execute("UPDATE attempts SET kept_until = due_at WHERE state IN ('STOPPING', 'ENDED')")
    _index_where_set("ix_attempts_verdict", "attempts", "verdict_due_at")
