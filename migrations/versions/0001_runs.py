"""Runs, their attempts and their history."""

import uuid
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")

# A trigger spares the hot path a second statement. SQLite drops it with its table, so a migration
# that rebuilds `runs` has to create it again.
MESSAGE = "CASE {dry_run} WHEN TRUE THEN 'Dry run: nothing was launched.' ELSE 'Accepted.' END"
INSERT = "INSERT INTO history (transaction_id, run_seq, at, stage, message)"
FIRST_HISTORY_LINE = {
    "sqlite": [
        f"""CREATE TRIGGER first_history_line AFTER INSERT ON runs BEGIN
            {INSERT} VALUES (NULL, new.seq, new.received_at, new.stage,
                {MESSAGE.format(dry_run="new.dry_run")});
        END"""
    ],
    "postgresql": [
        f"""CREATE FUNCTION first_history_line() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            {INSERT} SELECT pg_current_xact_id()::text::bigint, seq, received_at, stage,
                {MESSAGE.format(dry_run="dry_run")}
            FROM accepted;
            RETURN NULL;
        END $$""",
        """CREATE TRIGGER first_history_line AFTER INSERT ON runs REFERENCING NEW TABLE AS accepted
        FOR EACH STATEMENT EXECUTE FUNCTION first_history_line()""",
    ],
}


def _where_set(column: str) -> dict[str, Any]:
    return dict.fromkeys(("sqlite_where", "postgresql_where"), sa.text(f"{column} IS NOT NULL"))


def upgrade() -> None:
    op.create_table(
        "configurations",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("document", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_configurations"),
    )
    installation = op.create_table(
        "installation",
        sa.Column("id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_installation"),
    )
    op.create_table(
        "leases",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("epoch", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_leases"),
    )
    op.create_table(
        "shards",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("capacity", sa.Integer(), nullable=False),
        sa.Column("is_local", sa.Boolean(), nullable=False),
        sa.Column("takes_every_run", sa.Boolean(), nullable=False),
        sa.Column("problem", sa.Text()),
        sa.PrimaryKeyConstraint("name", name="pk_shards"),
    )
    op.create_table(
        "runs",
        sa.Column("seq", SERIAL, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("algorithm", sa.Text(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("tag", sa.Text()),
        sa.Column("queue", sa.Text(), nullable=False),
        sa.Column("rank", sa.Integer(), nullable=False),
        sa.Column("lane", sa.Text()),
        sa.Column("configuration_id", sa.Text(), nullable=False),
        sa.Column("attempt", sa.Integer()),
        sa.Column("dry_run", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("parent_id", sa.Text()),
        sa.Column("parent_algorithm", sa.Text()),
        sa.Column("spawned_by", sa.Text()),
        sa.Column("depth", sa.Integer(), server_default="0", nullable=False),
        sa.Column("refuses_children", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("idempotency_key", sa.Text()),
        sa.Column("request_digest", sa.Text()),
        sa.Column("api_version", sa.Text()),
        sa.Column("content_hash", sa.Text(), nullable=False),
        sa.Column("payload_valid_for", sa.Text()),
        sa.Column("received_by_host", sa.Text(), nullable=False),
        sa.Column("received_at", sa.Double(), nullable=False),
        sa.Column("modified_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.Column("has_stored_result", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("result_uri", sa.Text()),
        sa.Column("failure_cause", sa.Text()),
        sa.Column("failure_details", sa.Text()),
        sa.Column("payload_size", sa.BigInteger(), nullable=False),
        sa.Column("payload_key", sa.Text()),
        sa.Column("payload_body", sa.LargeBinary()),
        sa.CheckConstraint(
            "(finished_at IS NULL) = (stage IN ('NEW', 'BUFFERED', 'RUNNING'))", name="ck_runs_finished"
        ),
        sa.CheckConstraint("(payload_key IS NULL) <> (payload_body IS NULL)", name="ck_runs_payload"),
        sa.CheckConstraint("lane IS NULL OR finished_at IS NULL", name="ck_runs_waiting"),
        sa.PrimaryKeyConstraint("seq", name="pk_runs"),
        sa.UniqueConstraint("id", name="uq_runs_id"),
    )
    op.create_index("ix_runs_algorithm", "runs", ["algorithm", "seq"])
    op.create_index(
        "ix_runs_idempotency", "runs", ["idempotency_key"], unique=True, **_where_set("idempotency_key")
    )
    op.create_index("ix_runs_lane", "runs", ["lane", "rank", "seq"], **_where_set("lane"))
    op.create_index("ix_runs_parent", "runs", ["parent_id", "finished_at"], **_where_set("parent_id"))
    op.create_index("ix_runs_spawner", "runs", ["spawned_by", "finished_at"], **_where_set("spawned_by"))
    op.create_index("ix_runs_stage", "runs", ["stage", "seq"])
    op.create_index("ix_runs_tag", "runs", ["tag", "seq"], **_where_set("tag"))
    op.create_table(
        "attempts",
        sa.Column("run_seq", SERIAL, autoincrement=False, nullable=False),
        sa.Column("number", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("shard", sa.Text(), nullable=False),
        sa.Column("shape", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("job_uid", sa.Text()),
        sa.Column("note", sa.Text()),
        sa.Column("due_at", sa.Double()),
        sa.Column("claimed_by", sa.Text()),
        sa.Column("claims", sa.Integer(), server_default="0", nullable=False),
        sa.Column("propagation", sa.Text()),
        sa.Column("launched_at", sa.Double()),
        sa.Column("started_at", sa.Double()),
        sa.Column("ended_at", sa.Double()),
        sa.CheckConstraint(
            "job_uid IS NOT NULL OR state NOT IN ('PENDING', 'STARTED')", name="ck_attempts_job"
        ),
        sa.ForeignKeyConstraint(["run_seq"], ["runs.seq"], name="fk_attempts_run_seq"),
        sa.PrimaryKeyConstraint("run_seq", "number", name="pk_attempts"),
    )
    op.create_index("ix_attempts_work", "attempts", ["state", "shard", "due_at"])
    op.create_table(
        "history",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("transaction_id", sa.BigInteger()),
        sa.Column("run_seq", SERIAL, nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("message", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_history"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_history_cursor", "history", ["transaction_id", "id"], **_where_set("transaction_id"))
    op.create_index("ix_history_run", "history", ["run_seq"])
    op.create_table(
        "results",
        sa.Column("run_seq", SERIAL, autoincrement=False, nullable=False),
        sa.Column("content_type", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("key", sa.Text()),
        sa.Column("body", sa.LargeBinary()),
        sa.ForeignKeyConstraint(["run_seq"], ["runs.seq"], name="fk_results_run_seq"),
        sa.PrimaryKeyConstraint("run_seq", name="pk_results"),
    )
    for statement in FIRST_HISTORY_LINE[op.get_bind().dialect.name]:
        op.execute(statement)
    op.bulk_insert(installation, [{"id": uuid.uuid4().hex}])
