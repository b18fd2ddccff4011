"""Jobs' results that are stored with their attempts, and wait to become their runs' outcomes."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from nexus.runs.outcomes import UNREADABLE_JOB_RESULT, Outcome
from nexus.runs.records import AttemptId
from nexus.store.database import Transaction
from nexus.store.schema import attempts, runs, storable

_EARLIEST = (
    sa.select(runs.c.id, attempts.c.result_due_at)
    .join_from(attempts, runs)
    .where(attempts.c.result_due_at.is_not(None))
    .order_by(attempts.c.result_due_at)
    .limit(sa.bindparam("limit"))
)
_DUE = (
    sa.select(runs.c.id, attempts.c.number, attempts.c.result)
    .join_from(attempts, runs)
    .where(
        runs.c.id.in_(sa.bindparam("ids", expanding=True)), attempts.c.result_due_at <= sa.bindparam("now")
    )
)


def earliest(tx: Transaction, limit: int) -> dict[str, float]:
    """Return when each of the next results is due, by run."""
    return {row.id: row.result_due_at for row in tx.execute(_EARLIEST, {"limit": limit})}


def due(tx: Transaction, run_ids: Sequence[str]) -> dict[AttemptId, Outcome]:
    rows = tx.execute(_DUE, {"ids": run_ids, "now": tx.now})
    return {AttemptId(run_id, number): decode(result) for run_id, number, result in rows}


def encode(outcome: Outcome) -> str:
    fields = msgspec.to_builtins(outcome).items()
    return msgspec.json.encode({name: value and storable(value) for name, value in fields}).decode()


def decode(document: str | None) -> Outcome:
    try:
        return msgspec.json.decode(document or "", type=Outcome)
    except msgspec.DecodeError:
        return UNREADABLE_JOB_RESULT
