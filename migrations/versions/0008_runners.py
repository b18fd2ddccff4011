"""Pools of warm runners."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("runs", sa.Column("runner_of", sa.Text()))
    op.add_column("runs", sa.Column("runner_deaths", sa.Integer()))
    op.add_column("attempts", sa.Column("runner_id", sa.Text()))
    is_leased = sa.text("state = 'LEASED'")
    op.create_index(
        "ix_attempts_runner", "attempts", ["runner_id"], sqlite_where=is_leased, postgresql_where=is_leased
    )
    op.create_table(
        "pools",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("lane", sa.Text(), nullable=False),
        sa.Column("algorithm", sa.Text(), nullable=False),
        sa.Column("configuration_id", sa.Text(), nullable=False),
        sa.Column("submitted_by", sa.Text()),
        sa.Column("delegated_grants", sa.Text()),
        sa.Column("sources_key", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("keeps_warm", sa.Boolean(), nullable=False, server_default=sa.false()),
        sa.Column("failures", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("failed_at", sa.Double()),
        sa.Column("failure", sa.Text()),
        sa.PrimaryKeyConstraint("id", name="pk_pools"),
    )
    op.create_table(
        "runners",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("pool_id", sa.Text(), nullable=False),
        sa.Column("attempt", sa.Integer()),
        sa.Column("sequence", sa.BigInteger()),
        sa.Column("heard_at", sa.Double()),
        sa.Column("holding", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("runs_done", sa.BigInteger(), nullable=False, server_default="0"),
        sa.Column("first_run_at", sa.Double()),
        sa.Column("idle_since", sa.Double()),
        sa.Column("dismissal", sa.Text()),
        sa.Column("dismissed_at", sa.Double()),
        sa.Column("versions", sa.Text()),
        sa.PrimaryKeyConstraint("id", name="pk_runners"),
    )
    op.create_index("ix_runners_pool", "runners", ["pool_id"])
    # An earlier process would take a pool's runs for Jobs, and could not read their attempts.
    op.execute("UPDATE installation SET oldest_release = '0.2.0', oldest_schema = '0008'")
