"""Shipped code, files, checkpoints and reports."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    columns: dict[str, dict[str, Any]] = {
        "runs": {"code": sa.Text, "despite_failures": sa.Boolean, "reported": sa.Text},
        "attempts": {
            "image_digest": sa.Text,
            "code": sa.Text,
            "cpu_seconds": sa.Double,
            "peak_memory_bytes": sa.BigInteger,
        },
        "dependencies": {"pending_sweep": sa.Text},
        "runners": {"stack_of": sa.Text, "stack": sa.Text},
    }
    for table, kinds in columns.items():
        for name, kind in kinds.items():
            op.add_column(table, sa.Column(name, kind))
    op.create_table(
        "contents",
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("sha256", name="pk_contents"),
        sa.UniqueConstraint("key", name="uq_contents_key"),
    )
    op.create_table(
        "uploads",
        sa.Column("sha256", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("kept_until", sa.Double()),
        sa.PrimaryKeyConstraint("sha256", "owner", name="pk_uploads"),
    )
    op.create_table(
        "files",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("run_id", "kind", "name", "sha256")),
        sa.Column("attempt", sa.Integer()),
        sa.PrimaryKeyConstraint("run_id", "kind", "name", "sha256", name="pk_files"),
    )
    op.create_table(
        "reports",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False, autoincrement=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("document", sa.Text(), nullable=False),
        sa.Column("request_key", sa.Text()),
        sa.PrimaryKeyConstraint("run_id", "number", name="pk_reports"),
    )
    op.create_table(
        "images",
        sa.Column("reference", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("reference", name="pk_images"),
    )
    op.create_index("ix_uploads_owner", "uploads", ["owner"])
    op.create_index("ix_files_content", "files", ["sha256"])
    for name, table, column in (
        ("ix_uploads_kept", "uploads", "kept_until"),
        ("ix_dependencies_sweep", "dependencies", "pending_sweep"),
    ):
        is_set = sa.text(f"{column} IS NOT NULL")
        op.create_index(name, table, [column], sqlite_where=is_set, postgresql_where=is_set)
    # An earlier process would start a run without its code, and delete it without its files.
    op.execute("UPDATE installation SET oldest_release = '0.2.0', oldest_schema = '0009'")
