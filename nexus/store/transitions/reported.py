"""Attempts whose run has ended by a report, and whose Job has yet to be marked as finished."""

from collections.abc import Collection

import sqlalchemy as sa

from nexus.runs.records import AttemptId
from nexus.runs.stages import LIVE, AttemptState
from nexus.store.database import Transaction
from nexus.store.schema import attempts, runs
from nexus.store.transitions.attempts import IS_ATTEMPT, change, is_in, key_of

_HAS_JOB_TO_KEEP = is_in((*LIVE, AttemptState.ENDED))
_CHANGE = attempts.update().where(IS_ATTEMPT)
_NOTE = _CHANGE.where(_HAS_JOB_TO_KEEP).values(reported_at=sa.bindparam("now"))
_NOTE_OWN = _NOTE.values(started_at=sa.func.coalesce(attempts.c.started_at, sa.bindparam("now")))
_UNMARKED = (
    sa.select(runs.c.id, attempts.c.number, sa.case((_HAS_JOB_TO_KEEP, attempts.c.job_uid)))
    .join_from(attempts, runs)
    .where(attempts.c.shard == sa.bindparam("shard"), attempts.c.reported_at.is_not(None))
    .where(attempts.c.state != AttemptState.ASSIGNED)
    .order_by(attempts.c.reported_at)
    .limit(sa.bindparam("limit"))
)


def note(tx: Transaction, attempt: AttemptId, *, is_own: bool) -> None:
    """A report that the attempt made itself also shows that it has started."""
    tx.execute(_NOTE_OWN if is_own else _NOTE, key_of(attempt) | {"now": tx.now})


def unmarked(tx: Transaction, shard: str, limit: int) -> dict[AttemptId, str | None]:
    """With the Job's UID, or None if there is no Job or it is about to be removed."""
    rows = tx.execute(_UNMARKED, {"shard": shard, "limit": limit})
    return {AttemptId(run_id, number): uid for run_id, number, uid in rows}


def settle(tx: Transaction, done: Collection[AttemptId], refused: Collection[AttemptId]) -> None:
    """A Job that cannot be marked is not kept after its end: a restored database would misread it."""
    change(tx, _CHANGE, [*done, *refused], reported_at=None)
    change(tx, _CHANGE, refused, kept_until=tx.now)
    change(tx, _CHANGE.where(attempts.c.state == AttemptState.ENDED), refused, due_at=tx.now)
