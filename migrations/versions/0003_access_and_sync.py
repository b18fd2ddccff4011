"""API tokens, each run's submitter, and what the shards have been given."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

SUBMITTER = "coalesce(' from ' || {row}submitted_by || coalesce(', through run ' || {row}spawned_by, ''), '')"
MESSAGE = f"""CASE {{row}}dry_run WHEN TRUE THEN 'Dry run' || {SUBMITTER} || ': nothing was launched.'
    ELSE 'Accepted' || {SUBMITTER} || '.' END"""
INSERT = "INSERT INTO history (transaction_id, run_seq, at, stage, message)"
FIRST_HISTORY_LINE = {
    "sqlite": [
        "DROP TRIGGER first_history_line",
        f"""CREATE TRIGGER first_history_line AFTER INSERT ON runs BEGIN
            {INSERT} VALUES (NULL, new.seq, new.received_at, new.stage, {MESSAGE.format(row="new.")});
        END""",
    ],
    "postgresql": [
        f"""CREATE OR REPLACE FUNCTION first_history_line() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            {INSERT} SELECT pg_current_xact_id()::text::bigint, seq, received_at, stage,
                {MESSAGE.format(row="")}
            FROM accepted;
            RETURN NULL;
        END $$"""
    ],
}


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("rights", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("revoked_at", sa.Double()),
        sa.PrimaryKeyConstraint("id", name="pk_tokens"),
        sa.UniqueConstraint("digest", name="uq_tokens_digest"),
    )
    op.create_table(
        "supplies",
        sa.Column("item", sa.Text(), nullable=False),
        sa.Column("shard", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("version", sa.Text()),
        sa.Column("problem", sa.Text()),
        sa.Column("since", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("item", "shard", name="pk_supplies"),
    )
    op.add_column("runs", sa.Column("submitted_by", sa.Text()))
    op.add_column("runs", sa.Column("bequest", sa.Text()))
    op.add_column("attempts", sa.Column("assigned_at", sa.Double()))
    op.add_column("shards", sa.Column("supplied_at", sa.Double()))
    for statement in FIRST_HISTORY_LINE[op.get_bind().dialect.name]:
        op.get_bind().exec_driver_sql(statement)
