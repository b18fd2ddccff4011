"""Storing a batch of new runs in one transaction."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from nexus.errors import Conflict, InvalidRequest, NexusError, Unavailable
from nexus.runs.records import Blob, Parent
from nexus.store import history, schema
from nexus.store.database import Database, Transaction, describe_error
from nexus.store.schema import configurations, runs
from nexus.templates.configuration import Configuration

# With every column in use, this stays within the 32,766 parameters that SQLite allows a statement.
MAX_BATCH = 256

_COLUMNS = (
    "id", "algorithm", "stage", "tag", "queue", "rank", "lane", "configuration_id", "dry_run",
    "parent_id", "parent_algorithm", "spawned_by", "depth", "idempotency_key", "request_digest",
    "api_version", "content_hash", "payload_valid_for", "received_by_host", "received_at",
    "modified_at", "finished_at", "payload_size", "payload_key", "payload_body",
)  # fmt: skip


class Idempotency(Struct, frozen=True):
    key: str
    request_digest: str


class NewRun(Struct, frozen=True):
    id: str
    configuration: Configuration
    payload: Blob
    content_hash: str
    queue: str
    lane: str
    received_at: float
    received_by_host: str
    priority: int = 0
    tag: str | None = None
    dry_run: bool = False
    parent: Parent | None = None
    spawned_by: str | None = None
    depth: int = 0
    idempotency: Idempotency | None = None
    api_version: str | None = None
    payload_valid_for: str | None = None


def store_batch(database: Database, batch: Sequence[NewRun]) -> Sequence[str | NexusError]:
    """For each run, the id that its caller should get, or why it was not stored.

    A value that the database rejects fails the whole statement, so the batch is then halved until
    the run with that value stands alone.
    """
    try:
        return database.write(store_runs, batch)
    except Unavailable as error:
        return [error] * len(batch)
    except (sa.exc.DataError, sa.exc.IntegrityError, UnicodeError, OverflowError) as error:
        if len(batch) == 1:
            return [InvalidRequest(f"The database cannot store this run: {describe_error(error)}")]
        middle = len(batch) // 2
        return [*store_batch(database, batch[:middle]), *store_batch(database, batch[middle:])]


def store_runs(tx: Transaction, batch: Sequence[NewRun]) -> list[str | InvalidRequest]:
    refusing = _parents_refusing_children(tx, batch)
    admitted = [run for run in batch if run.dry_run or not run.parent or run.parent.run_id not in refusing]
    inserted = _insert(tx, admitted) if admitted else []
    history.append(tx, [run.id for run in inserted if not run.dry_run], "Accepted.")
    history.append(tx, [run.id for run in inserted if run.dry_run], "Dry run: nothing was launched.")
    stored = {run.id for run in inserted}
    return [run.id if run.id in stored else _explain_absence(tx, run) for run in batch]


def earlier_submission(tx: Transaction, idempotency: Idempotency) -> str | Conflict | None:
    query = sa.select(runs.c.id, runs.c.request_digest).where(runs.c.idempotency_key == idempotency.key)
    earlier = tx.execute(query).first()
    if earlier is None:
        return None
    if earlier.request_digest != idempotency.request_digest:
        return Conflict(
            f"This Idempotency-Key was used for a different request, which made run {earlier.id}."
        )
    return str(earlier.id)


def _parents_refusing_children(tx: Transaction, batch: Sequence[NewRun]) -> set[str]:
    parent_ids = {run.parent.run_id for run in batch if run.parent}
    if not parent_ids:
        return set()
    # The lock makes a cancel of the parent wait for this commit, so that its cascade sees the child.
    query = sa.select(runs.c.id, runs.c.refuses_children).where(runs.c.id.in_(parent_ids))
    return {row.id for row in tx.execute(query.with_for_update(read=True)) if row.refuses_children}


def _insert(tx: Transaction, batch: Sequence[NewRun]) -> Sequence[NewRun]:
    """Return the runs that were not there before."""
    distinct = {run.configuration.id: run.configuration.document for run in batch}
    _insert_rows(tx, configurations, ("id", "document"), sorted(distinct.items()))
    if _insert_rows(tx, runs, _COLUMNS, [_row(run) for run in batch]) == len(batch):
        return batch
    # Some met their idempotency key, or their own id from a commit whose reply was lost.
    without_history = ~sa.exists().where(schema.history.c.run_seq == runs.c.seq)
    query = sa.select(runs.c.id).where(runs.c.id.in_([run.id for run in batch]), without_history)
    fresh = set(tx.execute(query).scalars())
    return [run for run in batch if run.id in fresh]


def _explain_absence(tx: Transaction, run: NewRun) -> str | InvalidRequest:
    if run.idempotency and (earlier := earlier_submission(tx, run.idempotency)):
        return earlier
    if run.parent and not tx.execute(sa.select(runs.c.id).where(runs.c.id == run.id)).first():
        return InvalidRequest(
            f"Parent {run.parent.run_id} takes no more children: "
            "it, or a run above it, failed or was cancelled."
        )
    return run.id


def _row(run: NewRun) -> tuple[Any, ...]:
    parent, idempotency, dry = run.parent, run.idempotency, run.dry_run
    return (
        run.id, run.configuration.algorithm, "COMPLETED" if dry else "BUFFERED", run.tag, run.queue,
        -run.priority, None if dry else run.lane, run.configuration.id, dry,
        parent and parent.run_id, parent and parent.algorithm, run.spawned_by, run.depth,
        idempotency and idempotency.key, idempotency and idempotency.request_digest,
        run.api_version, run.content_hash, run.payload_valid_for, run.received_by_host, run.received_at,
        run.received_at, run.received_at if dry else None,
        run.payload.size, run.payload.key, run.payload.body,
    )  # fmt: skip


def _insert_rows(
    tx: Transaction, table: sa.Table, names: Sequence[str], rows: Sequence[tuple[Any, ...]]
) -> int:
    """Insert with one statement, skipping duplicates, and return how many rows went in.

    This is the hot path of accepting. SQLAlchemy would compile a multi-row statement anew each
    time, and the drivers' `executemany` hands the interpreter's lock back and forth for every row.
    """
    columns = {
        name: values for name, values in zip(names, zip(*rows, strict=True), strict=True)
        if values.count(None) < len(rows)
    }  # fmt: skip
    placeholders = "(" + ",".join(["%s" if tx.is_postgresql else "?"] * len(columns)) + ")"
    statement = (
        f"INSERT INTO {table.name} ({','.join(columns)}) VALUES {','.join([placeholders] * len(rows))}"
        " ON CONFLICT DO NOTHING"
    )
    values = tuple(value for row in zip(*columns.values(), strict=True) for value in row)
    return tx.connection.exec_driver_sql(statement, values, {"preserve_rowcount": True}).rowcount
