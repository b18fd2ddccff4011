"""An attempt from its Job's end to that Job's removal."""

from collections.abc import Collection, Mapping

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.records import AttemptId
from nexus.runs.stages import AWAITING_REMOVAL, AttemptState, Propagation
from nexus.store.database import Transaction
from nexus.store.schema import attempts, runs
from nexus.store.transitions.attempts import IS_ATTEMPT, change, is_in, key_of

_CHANGE_AWAITING_REMOVAL = attempts.update().where(IS_ATTEMPT, is_in(AWAITING_REMOVAL))
_FINISH = _CHANGE_AWAITING_REMOVAL.values(ended_at=sa.func.coalesce(attempts.c.ended_at, sa.bindparam("now")))
_child = runs.alias("child")
_DUE = (
    sa.select(
        runs.c.id,
        *attempts.c["number", "state", "job_uid", "propagation", "kept_until", "result_due_at"],
        (attempts.c.needs_log & attempts.c.started_at.is_not(None)).label("needs_log"),
        sa.exists().where(_child.c.parent_id == runs.c.id, ~runs.c.refuses_children).label("spares_children"),
    )
    .join_from(attempts, runs)
    .where(is_in(AWAITING_REMOVAL), attempts.c.shard == sa.bindparam("shard"))
    .where(attempts.c.due_at <= sa.bindparam("now"))
    .order_by(attempts.c.state.desc(), attempts.c.due_at)  # Running Jobs before ended ones.
    .limit(sa.bindparam("limit"))
)
_PARENTS_OF_LAUNCHES = (
    sa.select(runs.c.parent_id)
    .join_from(attempts, runs)
    .where(attempts.c.state == AttemptState.ASSIGNED, attempts.c.shard == sa.bindparam("shard"))
    .where(attempts.c.claimed_by.is_not(None))
)


class Removal(Struct, frozen=True):
    attempt: AttemptId
    job_uid: str | None
    propagation: Propagation
    needs_log: bool  # It has started, and its log is not stored to its end.
    has_ended: bool
    stays_for: float | None  # Seconds, unless the Job may go now.


def due(tx: Transaction, shard: str, limit: int) -> list[Removal]:
    rows = tx.execute(_DUE, {"shard": shard, "now": tx.now, "limit": limit}).all()
    # A child's Job being created may name one of these as its owner. If that were gone by then,
    # Kubernetes would collect the child.
    launching = set(tx.execute(_PARENTS_OF_LAUNCHES, {"shard": shard}).scalars()) if rows else set()
    removals = []
    for row in rows:
        kept_for = (row.kept_until or 0) - tx.now
        awaits_result = row.state == AttemptState.ENDED and row.result_due_at is not None
        stays = kept_for > 0 or awaits_result or row.id in launching
        chosen = Propagation(row.propagation or Propagation.BACKGROUND)
        removals.append(
            Removal(
                AttemptId(row.id, row.number),
                row.job_uid,
                Propagation.ORPHAN if row.spares_children else chosen,
                row.needs_log,
                row.state == AttemptState.ENDED,
                max(kept_for, 0) if stays else None,
            )
        )
    return removals


def settle(tx: Transaction, removed: Collection[AttemptId], retry_in: Mapping[AttemptId, float]) -> None:
    change(tx, _FINISH, removed, state=AttemptState.REMOVED, due_at=None, now=tx.now)
    if retry_in:
        rows = [key_of(attempt) | {"due_at": tx.now + seconds} for attempt, seconds in retry_in.items()]
        tx.execute(_CHANGE_AWAITING_REMOVAL, rows)
