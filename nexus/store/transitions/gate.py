"""Gate and ungate: keep runs out of their queue, and let them in.

A run passes three gates in turn: the runs that it comes after, its start time, and its sweep's limit.
"""

from collections.abc import Sequence

import sqlalchemy as sa
from msgspec import structs

from nexus.runs import outcomes
from nexus.runs.events import EventKind
from nexus.runs.records import Sweep
from nexus.store import schema
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries import history, sweeps
from nexus.store.queries import runs as run_queries
from nexus.store.queries.relations import dependencies
from nexus.store.queries.relations.dependencies import DependencyState
from nexus.store.queries.work.gates import free_slots
from nexus.store.schema import runs
from nexus.store.transitions.finish import finish

MAX_DOWNSTREAM = 2000


def review(tx: Transaction, run_ids: Sequence[str]) -> None:
    """Check these runs' gates. Let in those that pass, and fail those that come after a failed run.

    The runs are locked before their dependencies are read, so that no later end goes unnoticed.
    """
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
    _ungate(tx, [row.id for row in free if row.sweep_id not in throttled], "It has joined its queue.")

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
    finish(tx, failed)


def fill_slots(tx: Transaction, limit: int) -> None:
    for sweep_id, free in free_slots(tx).items():
        query = (
            sa.select(runs.c.id).where(runs.c.awaits_slot_of == sweep_id).order_by(runs.c.rank, runs.c.seq)
        )
        first = tx.execute(query.limit(min(free, limit)).with_for_update(key_share=True)).scalars().all()
        _ungate(tx, first, "Its sweep has room for it.", has_slot_of=sweep_id)


def start_sweep(tx: Transaction, wanted: Sweep, start: sweeps.SweepStart) -> Sweep:
    """Start or resume a sweep. If its owner resumes it with another limit, its runs are gated by that."""
    sweep = sweeps.start_or_resume(tx, wanted, start)
    if sweep.owner != wanted.owner or wanted.max_parallel in (None, sweep.max_parallel):
        return sweep
    _throttle(tx, sweep.id, wanted.max_parallel)
    return structs.replace(sweep, max_parallel=wanted.max_parallel)


def _throttle(tx: Transaction, sweep_id: str, limit: int | None) -> None:
    """The sweep's runs that are still queued go back to wait for a slot. Those with a shard fill one."""
    tx.execute(schema.sweeps.update().where(schema.sweeps.c.id == sweep_id).values(max_parallel=limit))
    let_in = runs.update().where(
        runs.c.sweep_id == sweep_id, runs.c.finished_at.is_(None), runs.c.gated_lane.is_(None)
    )
    back = {"gated_lane": runs.c.lane, "lane": None, "awaits_slot_of": sweep_id, "start_by": None}
    tx.execute(let_in.where(runs.c.attempt.is_(None)).values(**back, has_slot_of=None))
    tx.execute(let_in.values(has_slot_of=sweep_id))


def _ungate(tx: Transaction, run_ids: Sequence[str], message: str, **more: object) -> None:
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
    history.append(tx, EventKind.UNGATED, run_ids, message)
    tx.effects.may_admit_more |= bool(run_ids)


def _change(tx: Transaction, run_ids: Sequence[str], **values: object) -> None:
    for chunk in in_chunks(run_ids):
        tx.execute(runs.update().where(runs.c.id.in_(chunk)).values(**values))
