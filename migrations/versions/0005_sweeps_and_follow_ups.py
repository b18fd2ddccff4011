"""Sweeps, retries, held runs, memoization, memory recommendations, webhooks, live logs and charts."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    _extend_runs()
    op.create_table(
        "sweeps",
        sa.Column("seq", SERIAL, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("algorithm", sa.Text(), nullable=False),
        sa.Column("name", sa.Text()),
        sa.Column("rows", sa.BigInteger()),
        sa.Column("max_parallel", sa.Integer()),
        sa.Column("owner", sa.Text()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("resume_key", sa.Text()),
        sa.PrimaryKeyConstraint("seq", name="pk_sweeps"),
        sa.UniqueConstraint("id", name="uq_sweeps_id"),
        sa.UniqueConstraint("resume_key", name="uq_sweeps_resume_key"),
    )
    op.create_table(
        "dependencies",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("upstream_id", sa.Text(), nullable=False),
        sa.Column("standing", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "position", name="pk_dependencies"),
    )
    op.create_index("ix_dependencies_standing", "dependencies", ["run_id", "standing"])
    op.create_index("ix_dependencies_upstream", "dependencies", ["upstream_id"])
    op.create_table(
        "lessons",
        sa.Column("algorithm", sa.Text(), nullable=False),
        sa.Column("image", sa.Text(), nullable=False),
        sa.Column("memory", sa.BigInteger(), nullable=False),
        sa.Column("learnt_at", sa.Double(), nullable=False),
        sa.Column("is_news", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("algorithm", "image", name="pk_lessons"),
    )
    op.create_table(
        "deliveries",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", name="pk_deliveries"),
    )
    op.create_index("ix_deliveries_due", "deliveries", ["origin", "due_at"])
    op.create_table(
        "relays",
        sa.Column("job_name", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("wanted_until", sa.Double(), nullable=False),
        sa.Column("bookmark", sa.Text()),
        sa.Column("length", sa.BigInteger(), nullable=False),
        sa.Column("is_drained", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("job_name", name="pk_relays"),
    )
    op.create_table(
        "relayed",
        sa.Column("job_name", sa.Text(), nullable=False),
        sa.Column("ends_at", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("text", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("job_name", "ends_at", name="pk_relayed"),
    )
    op.create_table(
        "activity",
        sa.Column("at", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("queue", sa.Text(), nullable=False),
        *(
            sa.Column(name, sa.BigInteger(), nullable=False, server_default="0")
            for name in ("waiting", "running", "completed", "failed", "cancelled")
        ),
        sa.PrimaryKeyConstraint("at", "queue", name="pk_activity"),
    )


def _extend_runs() -> None:
    columns: dict[str, sa.types.TypeEngine[Any]] = {
        "max_wait_seconds": sa.Integer(),
        "sweep_id": sa.Text(),
        "sweep_row": sa.BigInteger(),
        "retry_of": sa.Text(),
        "retried_by": sa.Text(),
        "held_lane": sa.Text(),
        "review_at": sa.Double(),
        "not_before": sa.Double(),
        "has_dependencies": sa.Boolean(),
        "has_dependents": sa.Boolean(),
        "awaits_slot_of": sa.Text(),
        "has_slot_of": sa.Text(),
        "memo_key": sa.Text(),
        "memo_of": sa.Text(),
        "memory_lesson": sa.Text(),
        "webhook": sa.Text(),
    }
    for name, kind in columns.items():
        op.add_column("runs", sa.Column(name, kind))
    for name, indexed in {
        "sweep": ["sweep_id", "seq"],
        "held": ["held_lane"],
        "review": ["review_at"],
        "awaits_slot": ["awaits_slot_of", "rank", "seq"],
        "has_slot": ["has_slot_of"],
        "memo": ["memo_key", "finished_at"],
        "memo_of": ["memo_of"],
    }.items():
        _index_where(name, f"{indexed[0]} IS NOT NULL", indexed)
    _index_where(
        "row", "sweep_row IS NOT NULL AND retried_by IS NULL", ["sweep_id", "sweep_row"], unique=True
    )
    _index_where("queue", "queue <> 'default'", ["queue", "seq"])


def _index_where(name: str, condition: str, columns: list[str], *, unique: bool = False) -> None:
    where = sa.text(condition)
    op.create_index(
        f"ix_runs_{name}", "runs", columns, unique=unique, sqlite_where=where, postgresql_where=where
    )
