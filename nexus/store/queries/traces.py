"""Trace records: what past runs asked for and when, from which the simulator can replay them."""

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.events import EventKind
from nexus.runs.records import AttemptId
from nexus.store.database import Transaction
from nexus.store.schema import attempts, history, runs

PAGE = 1000

_UNGATED_AT = (
    sa.select(sa.func.max(history.c.at))
    .where(history.c.run_seq == runs.c.seq, history.c.kind == EventKind.UNGATED)
    .scalar_subquery()
)
_RECORDS = (
    sa.select(
        *runs.c["id", "rank", "configuration_id"],
        *attempts.c["number", "queue", "requests", "assigned_at", "started_at", "ended_at"],
        sa.func.coalesce(_UNGATED_AT, runs.c.received_at).label("queued_at"),
        sa.func.coalesce(runs.c.parent_id, runs.c.spawned_by).label("parent"),
    )
    .join_from(attempts, runs)
    .where(attempts.c.assigned_at.is_not(None), attempts.c.runner_id.is_(None))
    .order_by(attempts.c.run_seq, attempts.c.number)
)


class TraceRecord(Struct):
    """An attempt. One that has yet to start or to end is taken to do so now."""

    id: AttemptId
    parent: str | None
    configuration_id: str
    queue: str
    requests: str
    priority: int
    queued_at: float
    assigned_at: float
    started_at: float
    ended_at: float


def page(
    tx: Transaction, after_seq: int, last_seq: int, since: float
) -> tuple[list[TraceRecord], int | None]:
    """Return the records of the next runs, and the `seq` to go on from."""
    is_ahead = (runs.c.seq > after_seq) & (runs.c.seq <= last_seq)
    seqs = tx.execute(sa.select(runs.c.seq).where(is_ahead).order_by(runs.c.seq).limit(PAGE)).scalars().all()
    if not seqs:
        return [], None
    trace_records: list[TraceRecord] = []
    for row in tx.execute(
        _RECORDS.where(attempts.c.run_seq.between(seqs[0], seqs[-1]), runs.c.received_at >= since)
    ):
        is_further = bool(trace_records) and trace_records[-1].id.run_id == row.id
        ended_at = max(row.assigned_at, row.ended_at or tx.now)
        trace_records.append(
            TraceRecord(
                AttemptId(row.id, row.number),
                row.parent,
                row.configuration_id,
                row.queue,
                row.requests,
                -row.rank,
                min(row.assigned_at, trace_records[-1].ended_at if is_further else row.queued_at),
                row.assigned_at,
                min(ended_at, max(row.assigned_at, row.started_at or ended_at)),
                ended_at,
            )
        )
    return trace_records, seqs[-1]
