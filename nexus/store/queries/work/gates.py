"""Gated runs: those kept out of their queue by other runs, a start time, a sweep's limit or a restore."""

from collections import Counter
from collections.abc import Sequence

import sqlalchemy as sa

from nexus.admission.lanes import parse_lane
from nexus.runs.records import SWEEP_PREFIX, Run, timestamp
from nexus.store.database import Transaction
from nexus.store.queries import sweeps
from nexus.store.queries.relations import dependencies
from nexus.store.schema import runs

HELD_SINCE_RESTORE = (
    "It is held because the database was restored, and it may have run or been cancelled since the backup. "
    "An operator can let it go on with `nexus release`, or cancel it."
)
_SWEEPS_WITH_WAITERS = sa.text("""
    WITH RECURSIVE waited (id) AS (
        SELECT min(awaits_slot_of) FROM runs WHERE awaits_slot_of IS NOT NULL
        UNION ALL
        SELECT (SELECT min(awaits_slot_of) FROM runs WHERE awaits_slot_of > waited.id)
        FROM waited WHERE id IS NOT NULL
    )
    SELECT sweeps.id, sweeps.max_parallel - (SELECT count(*) FROM runs WHERE has_slot_of = sweeps.id)
    FROM waited JOIN sweeps ON sweeps.id = waited.id
""")
_NEXT_REVIEWS = (
    sa.select(runs.c.id, runs.c.review_at)
    .where(runs.c.review_at.is_not(None))
    .order_by(runs.c.review_at)
    .limit(sa.bindparam("limit"))
)
_HAS_WORK = sa.text("""
    SELECT EXISTS (SELECT 1 FROM lessons WHERE is_news)
        OR (SELECT min(pending_sweep) FROM dependencies WHERE pending_sweep IS NOT NULL) IS NOT NULL
        OR (SELECT min(review_at) FROM runs WHERE review_at IS NOT NULL) IS NOT NULL
        OR (SELECT min(awaits_slot_of) FROM runs WHERE awaits_slot_of IS NOT NULL) IS NOT NULL
""")


def may_have_work(tx: Transaction) -> bool:
    """Return whether a gate is to be checked or a memory recommendation to be applied.

    An idle installation runs only this query.
    """
    return bool(tx.execute(_HAS_WORK).scalar())


def next_reviews(tx: Transaction, limit: int) -> dict[str, float]:
    """Return when the gates of the next runs are to be checked, by run."""
    return {row.id: row.review_at for row in tx.execute(_NEXT_REVIEWS, {"limit": limit})}


def free_slots(tx: Transaction) -> dict[str, int]:
    """Return the number of free slots of each sweep that has both a free slot and a run to fill it."""
    return {sweep_id: free for sweep_id, free in tx.execute(_SWEEPS_WITH_WAITERS) if free > 0}


def counts_by_queue(tx: Transaction) -> Counter[str]:
    query = sa.select(runs.c.gated_lane, sa.func.count()).where(runs.c.gated_lane.is_not(None))
    counts: Counter[str] = Counter()
    for lane, count in tx.execute(query.group_by(runs.c.gated_lane)):
        counts[parse_lane(lane).queue] += count
    return counts


def reasons(tx: Transaction, gated: Sequence[Run]) -> dict[str, str]:
    obstacles = dependencies.obstacles(tx, [run.id for run in gated if run.has_dependencies])
    limits = sweeps.throttled_among(
        tx, {run.awaits_slot_of for run in gated if run.awaits_slot_of}, lock=False
    )

    def reason(run: Run) -> str:
        if run.restored_at:
            return HELD_SINCE_RESTORE
        if run.id in obstacles:
            upstream, _ = obstacles[run.id]
            if upstream.startswith(SWEEP_PREFIX):
                return f"Waiting for every row of sweep {upstream.removeprefix(SWEEP_PREFIX)} to finish."
            return f"Waiting for run {upstream} to succeed."
        if run.not_before and run.not_before > tx.now:
            return f"It is not to start before {timestamp(run.not_before)[:19]}Z."
        if run.awaits_slot_of in limits:
            return f"Waiting for its turn: its sweep runs at most {limits[run.awaits_slot_of]:,} at a time."
        if run.attempt and (run.attempt.runner_id or run.attempt.replicas):
            return "Its last attempt failed, and it is tried again after a pause."
        return f"It is about to join queue {run.queue}."

    return {run.id: reason(run) for run in gated}


def count_restored(tx: Transaction) -> int:
    return int(tx.execute(sa.select(sa.func.count()).where(runs.c.restored_at.is_not(None))).scalar_one())
