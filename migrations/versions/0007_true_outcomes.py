"""What it takes to tell a run's true outcome, and to lose nothing."""

import re

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

SUBMITTER = "coalesce(' from ' || submitted_by || coalesce(', through run ' || spawned_by, ''), '')"
MESSAGE = f"""CASE dry_run WHEN TRUE THEN 'Dry run' || {SUBMITTER} || ': nothing was launched.'
    ELSE 'Accepted' || {SUBMITTER} || '.' END"""
INSERT = "INSERT INTO history (transaction_id, run_seq, at, stage, kind, message)"


def upgrade() -> None:
    op.add_column("runs", sa.Column("v1_cause", sa.Text()))
    op.add_column("runs", sa.Column("restored_at", sa.Double()))
    op.add_column("attempts", sa.Column("trouble_since", sa.Double()))
    op.add_column("attempts", sa.Column("reported_at", sa.Double()))
    _index_where_set("ix_runs_restored", "runs", "restored_at", ["restored_at"])
    _index_where_set("ix_attempts_reported", "attempts", "reported_at", ["shard", "reported_at"])
    _extend_shards()
    _add_algorithm_activity()
    _index_where_set("ix_runs_object", "runs", "payload_key", ["payload_key", "payload_size"])
    _index_where_set("ix_results_object", "results", "key", ["key", "size"])
    op.create_table(
        "deleted_objects",
        sa.Column("key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("key", name="pk_deleted_objects"),
    )
    _extend_history()
    _mend_verdicts()
    _extend_sweeps()
    _add_log_pieces()
    op.add_column("installation", sa.Column("oldest_release", sa.Text()))
    op.add_column("installation", sa.Column("oldest_schema", sa.Text()))
    op.execute("UPDATE installation SET oldest_release = '0.2.0', oldest_schema = '0007'")


def _index_where_set(name: str, table: str, column: str, columns: list[str]) -> None:
    is_set = sa.text(f"{column} IS NOT NULL")
    op.create_index(name, table, columns, sqlite_where=is_set, postgresql_where=is_set)


def _extend_history() -> None:
    op.add_column("history", sa.Column("kind", sa.Text()))
    # These lines are the only record of when a run joined its queue, which the simulator's traces need.
    op.execute(
        "UPDATE history SET kind = 'ungated' "
        "WHERE message IN ('Nothing holds it back any more.', 'Its sweep has room for it.')"
    )
    op.add_column(
        "installation", sa.Column("cursor_offset", sa.BigInteger(), nullable=False, server_default="0")
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute(
            f"""CREATE OR REPLACE FUNCTION first_history_line() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                {INSERT} SELECT pg_current_xact_id()::text::bigint + (SELECT cursor_offset FROM installation),
                    seq, received_at, stage, 'accepted', {MESSAGE}
                FROM accepted;
                RETURN NULL;
            END $$"""
        )
    else:
        op.execute("DROP TRIGGER first_history_line")
        op.execute(
            f"""CREATE TRIGGER first_history_line AFTER INSERT ON runs BEGIN
                {INSERT} SELECT NULL, seq, received_at, stage, 'accepted', {MESSAGE}
                FROM runs WHERE seq = new.seq;
            END"""
        )


def _mend_verdicts() -> None:
    """Repair stored Job results.

    Tokens were blanked from the encoded JSON, where the `n` of a line break could pass for a token's start.
    """
    connection = op.get_bind()
    attempts = sa.table("attempts", *map(sa.column, ("run_seq", "number", "verdict", "verdict_due_at")))
    held = attempts.select().where(attempts.c.verdict_due_at.is_not(None), attempts.c.verdict.is_not(None))
    for seq, number, verdict, _ in connection.execute(held).all():
        mended = re.sub(r"\\.", lambda escape: "\\n[" if escape[0] == "\\[" else escape[0], verdict)
        is_it = (attempts.c.run_seq == seq) & (attempts.c.number == number)
        if mended != verdict:
            connection.execute(attempts.update().where(is_it).values(verdict=mended))


def _extend_sweeps() -> None:
    """An existing sweep takes its template's version from its first run."""
    op.add_column("sweeps", sa.Column("request_digest", sa.Text()))
    op.add_column("sweeps", sa.Column("versions", sa.Text()))
    op.add_column("sweeps", sa.Column("requested_at", sa.Double()))
    op.execute(
        """
        UPDATE sweeps SET (requested_at, versions) = (
            SELECT CASE WHEN spawned_by IS NULL THEN sweeps.created_at END,
                '{"template": "' || configuration_id || '"}'
            FROM runs WHERE sweep_id = sweeps.id ORDER BY runs.seq LIMIT 1
        )
        """
    )
    op.create_index("ix_sweeps_requested", "sweeps", ["owner", "requested_at"])


def _extend_shards() -> None:
    op.add_column("shards", sa.Column("identity", sa.Text()))
    op.add_column("shards", sa.Column("refused_identity", sa.Text()))
    op.add_column("shards", sa.Column("rebinds", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("shards", sa.Column("refusal", sa.Text()))
    op.add_column("cordons", sa.Column("is_removed", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("cordons", sa.Column("removal_problem", sa.Text()))


def _add_algorithm_activity() -> None:
    op.create_table(
        "algorithm_activity",
        sa.Column("at", sa.BigInteger(), autoincrement=False),
        sa.Column("queue", sa.Text()),
        sa.Column("algorithm", sa.Text()),
        *(
            sa.Column(name, sa.BigInteger(), nullable=False, server_default="0")
            for name in ("waiting", "running", "completed", "failed", "cancelled")
        ),
        sa.PrimaryKeyConstraint("at", "queue", "algorithm", name="pk_algorithm_activity"),
    )


def _add_log_pieces() -> None:
    op.create_table(
        "log_pieces",
        sa.Column("run_seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=False),
        sa.Column("number", sa.Integer(), autoincrement=False),
        sa.Column("starts_at", sa.BigInteger(), autoincrement=False),
        sa.Column("ends_at", sa.BigInteger(), nullable=False),
        sa.Column("bookmark", sa.Text()),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["run_seq"], ["runs.seq"], name="fk_log_pieces_run_seq"),
        sa.PrimaryKeyConstraint("run_seq", "number", "starts_at", name="pk_log_pieces"),
    )
    is_needed = sa.text("needs_log")
    op.create_index(
        "ix_attempts_log", "attempts", ["shard"], sqlite_where=is_needed, postgresql_where=is_needed
    )
    # These tables hold copies of output for current followers of a log, and nothing else would delete them.
    op.execute("DELETE FROM relayed")
    op.execute("DELETE FROM relays")
