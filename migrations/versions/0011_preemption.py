"""Preemption, guarantees and gangs."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    columns: dict[str, dict[str, Any]] = {
        "attempts": {
            "replicas": sa.Integer,
            "victim_priority": sa.Integer,
            "saved_at": sa.Double,
            "interruption": sa.Text,
            "stop_by": sa.Double,
            "preempted_for": sa.Text,
            "nomination": sa.Text,
        },
        "runs": {"preemptions": sa.Integer},
        "queues": {"guaranteed": sa.Text},
    }
    for table, kinds in columns.items():
        for name, kind in kinds.items():
            op.add_column(table, sa.Column(name, kind))
    op.add_column("cordons", sa.Column("requeues", sa.Boolean, nullable=False, server_default=sa.false()))
    for name, column, indexed in (
        ("ix_attempts_preemptible", "victim_priority", ["state", "queue", "victim_priority"]),
        ("ix_attempts_stop_by", "stop_by", ["stop_by"]),
        ("ix_attempts_preempted_for", "preempted_for", ["preempted_for"]),
    ):
        is_set = sa.text(f"{column} IS NOT NULL")
        op.create_index(name, "attempts", indexed, sqlite_where=is_set, postgresql_where=is_set)
