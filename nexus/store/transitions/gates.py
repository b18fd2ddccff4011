"""Runs that are kept out of their queue: by dependencies, then by their time, then by their sweep's limit."""

from collections import Counter
from collections.abc import Sequence

import sqlalchemy as sa

from nexus.admission.lanes import parse_lane
from nexus.runs import outcomes
from nexus.runs.records import Run, timestamp
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries import dependencies, history, sweeps
from nexus.store.queries import runs as run_queries
from nexus.store.queries.dependencies import DependencyState
from nexus.store.schema import runs
from nexus.store.transitions import endings

# These lines of its history are the only record of when a run joined its queue.
LET_IN, GIVEN_A_SLOT = "Nothing holds it back any more.", "Its sweep has room for it."

MAX_DOWNSTREAM = 2000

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
        OR (SELECT min(review_at) FROM runs WHERE review_at IS NOT NULL) IS NOT NULL
        OR (SELECT min(awaits_slot_of) FROM runs WHERE awaits_slot_of IS NOT NULL) IS NOT NULL
""")


def may_have_work(tx: Transaction) -> bool:
    """All that an idle installation has to ask."""
    return bool(tx.execute(_HAS_WORK).scalar())


def next_reviews(tx: Transaction, limit: int) -> dict[str, float]:
    """When each is due, by run."""
    return {row.id: row.review_at for row in tx.execute(_NEXT_REVIEWS, {"limit": limit})}


def review(tx: Transaction, run_ids: Sequence[str]) -> endings.Endings:
    """The runs are locked before their dependencies are read, so that no later end goes unnoticed."""
    query = sa.select(*runs.c["id", "not_before", "sweep_id", "review_at", "restored_at"])
    query = query.where(runs.c.id.in_(run_ids)).order_by(runs.c.seq).with_for_update(key_share=True)
    due = [row for row in tx.execute(query) if row.review_at is not None]
    obstacles = dependencies.obstacles(tx, [row.id for row in due])
    blocked = obstacles.keys() | {row.id for row in due if row.restored_at}
    early = {row.id for row in due if row.id not in blocked and (row.not_before or 0) > tx.now}
    free = [row for row in due if row.id not in blocked and row.id not in early]
    throttled = sweeps.throttled_among(tx, {row.sweep_id for row in free if row.sweep_id})
    _change(tx, list(blocked), review_at=None)
    _change(tx, list(early), review_at=runs.c.not_before)
    _change(
        tx,
        [row.id for row in free if row.sweep_id in throttled],
        review_at=None,
        awaits_slot_of=runs.c.sweep_id,
    )
    _let_in(tx, [row.id for row in free if row.sweep_id not in throttled], LET_IN)

    broken = {
        run_id: upstream
        for run_id, (upstream, standing) in obstacles.items()
        if standing is DependencyState.BROKEN
    }
    upstreams = run_queries.get_many(tx, list(set(broken.values())))
    failed = {
        run_id: outcomes.dependency_failed(each, upstreams.get(each)) for run_id, each in broken.items()
    }
    # A whole chain ends in this transaction, where each link would otherwise take one of its own.
    for run_id, upstream in dependencies.downstream_of(tx, list(broken), MAX_DOWNSTREAM):
        failed.setdefault(run_id, outcomes.dependency_failed_too(upstream))
    return endings.finish(tx, failed)


def free_slots(tx: Transaction) -> dict[str, int]:
    """Of the sweeps that have both a free slot and a run to fill it."""
    return {sweep_id: free for sweep_id, free in tx.execute(_SWEEPS_WITH_WAITERS) if free > 0}


def fill_slots(tx: Transaction, limit: int) -> None:
    for sweep_id, free in free_slots(tx).items():
        query = (
            sa.select(runs.c.id).where(runs.c.awaits_slot_of == sweep_id).order_by(runs.c.rank, runs.c.seq)
        )
        first = tx.execute(query.limit(min(free, limit)).with_for_update(key_share=True)).scalars().all()
        _let_in(tx, first, GIVEN_A_SLOT, has_slot_of=sweep_id)


def counts_by_queue(tx: Transaction) -> Counter[str]:
    query = sa.select(runs.c.gated_lane, sa.func.count()).where(runs.c.gated_lane.is_not(None))
    counts: Counter[str] = Counter()
    for lane, count in tx.execute(query.group_by(runs.c.gated_lane)):
        counts[parse_lane(lane).queue] += count
    return counts


def reasons(tx: Transaction, held: Sequence[Run]) -> dict[str, str]:
    obstacles = dependencies.obstacles(tx, [run.id for run in held if run.has_dependencies])
    limits = sweeps.throttled_among(
        tx, {run.awaits_slot_of for run in held if run.awaits_slot_of}, lock=False
    )

    def reason(run: Run) -> str:
        if run.restored_at:
            return HELD_SINCE_RESTORE
        if run.id in obstacles:
            return f"Waiting for run {obstacles[run.id][0]} to succeed."
        if run.not_before and run.not_before > tx.now:
            return f"It is not to start before {timestamp(run.not_before)[:19]}Z."
        if run.awaits_slot_of in limits:
            return f"Waiting for its turn: its sweep runs at most {limits[run.awaits_slot_of]:,} at a time."
        return f"It is about to join queue {run.queue}."

    return {run.id: reason(run) for run in held}


def _let_in(tx: Transaction, run_ids: Sequence[str], message: str, **more: object) -> None:
    """A template's limit on waiting counts from here."""
    _change(
        tx,
        run_ids,
        lane=runs.c.gated_lane,
        gated_lane=None,
        review_at=None,
        awaits_slot_of=None,
        start_by=sa.literal(tx.now, sa.Double) + runs.c.max_wait_seconds,
        modified_at=tx.now,
        **more,
    )
    history.append(tx, run_ids, message)


def _change(tx: Transaction, run_ids: Sequence[str], **values: object) -> None:
    for chunk in in_chunks(run_ids):
        tx.execute(runs.update().where(runs.c.id.in_(chunk)).values(**values))
