"""Queues' namespaces, usage and the record of changes."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    columns: dict[str, dict[str, Any]] = {
        "attempts": {"namespace": sa.Text, "spans": sa.Text, "is_metered": sa.Boolean},
        "queues": {"tenant": sa.Text},
        "tokens": {"created_by": sa.Text, "used_at": sa.Double},
    }
    for table, kinds in columns.items():
        for name, kind in kinds.items():
            op.add_column(table, sa.Column(name, kind))
    # The attempts that are stored already match this, so their usage is added up too.
    unmetered = sa.text("is_metered IS NULL AND runner_id IS NULL")
    op.create_index(
        "ix_attempts_unmetered", "attempts", ["ended_at"], sqlite_where=unmetered, postgresql_where=unmetered
    )
    keys = ("queue", "submitter", "algorithm", "shard")
    op.create_table(
        "usage",
        sa.Column("at", sa.BigInteger(), autoincrement=False, nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in keys),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("pods", "cpu", "memory", "gpu")),
        sa.PrimaryKeyConstraint("at", *keys, name="pk_usage"),
    )
    op.create_table(
        "namespaces_with_copies",
        sa.Column("shard", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("shard", "name", name="pk_namespaces_with_copies"),
    )
    op.create_table(
        "changes",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("actor", sa.Text()),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("action", "kind", "name", "fields")),
        sa.PrimaryKeyConstraint("id", name="pk_changes"),
    )
    op.create_index("ix_changes_subject", "changes", ["kind", "name", "id"])
    op.create_table(
        "manifests",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("document", sa.Text()),
        sa.Column("version", sa.Text()),
        sa.PrimaryKeyConstraint("kind", "name", name="pk_manifests"),
    )
