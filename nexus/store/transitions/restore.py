"""Restore: gate the runs that were unfinished in a backup, until an operator releases them.

Since the backup was made, they may have run or have been cancelled.
"""

from collections.abc import Callable, Sequence

import sqlalchemy as sa

from nexus.runs.events import EventKind
from nexus.runs.records import Run
from nexus.runs.stages import UNFINISHED, AttemptState
from nexus.store.database import Transaction, in_chunks, unindexed
from nexus.store.queries import history, schedules
from nexus.store.queries import runs as run_queries
from nexus.store.schema import runs
from nexus.store.transitions import pools
from nexus.store.transitions.attempts.requeue import Requeue, requeue

_IS_HELD = runs.c.restored_at.is_not(None)


def hold_unfinished(tx: Transaction, lane_of: Callable[[Run], str]) -> None:
    """No Job is created for these runs until they are released. One that has a Job may still report.

    Runners are stopped, since nobody knows what they have taken since. Their pools start new ones.
    """
    pools.stop_all(tx, "the database was restored")
    schedules.note_restore(tx)
    query = sa.select(runs.c.id).where(runs.c.stage.in_(UNFINISHED), ~_IS_HELD)
    for run_ids in in_chunks(tx.execute(query).scalars().all()):
        these = runs.update().where(runs.c.id.in_(run_ids))
        tx.execute(these.values(restored_at=tx.now, start_by=None, awaits_slot_of=None, modified_at=tx.now))
        tx.execute(these.where(unindexed(runs.c.lane).is_not(None)).values(gated_lane=runs.c.lane, lane=None))
        message = "Its attempt had no Job when the backup was made, and was withdrawn."
        unlaunched = [
            Requeue(run.attempt.id, run.attempt.shard, lane_of(run), message)
            for run in run_queries.get_many(tx, run_ids).values()
            if run.attempt and run.attempt.state is AttemptState.ASSIGNED
        ]
        requeue(tx, unlaunched)
        tx.execute(these.where(unindexed(runs.c.gated_lane).is_not(None)).values(has_slot_of=None))
        history.append(
            tx,
            EventKind.RESTORED,
            run_ids,
            "The database was restored. The run is held until an operator decides.",
        )


def release(tx: Transaction, run_ids: Sequence[str], by: str | None) -> list[str]:
    """Return the runs that were held. Their other gates are checked next."""
    let_go = (
        runs.update().where(runs.c.id.in_(run_ids), _IS_HELD).values(restored_at=None, modified_at=tx.now)
    )
    released = list(tx.execute(let_go.returning(runs.c.id)).scalars())
    waiting = runs.update().where(runs.c.id.in_(released))
    is_waiting = unindexed(runs.c.gated_lane).is_not(None)
    tx.execute(waiting.where(is_waiting).values(review_at=tx.now, has_slot_of=None))
    tx.effects.may_open_gates = True
    history.append(tx, EventKind.RELEASED, released, f"Released by {by}." if by else "Released.")
    return released
