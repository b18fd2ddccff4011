"""Which runs are to start after which, and how each of those stands."""

from collections.abc import Sequence
from enum import IntEnum

import sqlalchemy as sa

from nexus.runs.records import SWEEP_PREFIX, Run
from nexus.store.database import Transaction, in_chunks
from nexus.store.schema import dependencies, runs


class DependencyState(IntEnum):
    """The lowest among a run's dependencies decides."""

    BROKEN = 0
    PENDING = 1
    MET = 2


def obstacles(tx: Transaction, run_ids: Sequence[str]) -> dict[str, tuple[str, DependencyState]]:
    """Return, for each run that has one, a broken dependency or else a pending one."""
    worst = (
        sa.select(dependencies.c.position)
        .where(dependencies.c.run_id == runs.c.id, dependencies.c.standing < int(DependencyState.MET))
        .order_by(dependencies.c.standing)
        .limit(1)
        .correlate(runs)
        .scalar_subquery()
    )
    found = dependencies.alias("found")
    query = sa.select(runs.c.id, found.c.upstream_id, found.c.standing).join_from(
        runs, found, (found.c.run_id == runs.c.id) & (found.c.position == worst)
    )
    return {
        run_id: (upstream_id, DependencyState(standing))
        for chunk in in_chunks(run_ids)
        for run_id, upstream_id, standing in tx.execute(query.where(runs.c.id.in_(chunk)))
    }


def downstream_of(tx: Transaction, run_ids: Sequence[str], limit: int) -> list[tuple[str, str]]:
    """Return the unfinished runs that wait for these, directly or not, each with the run it comes after."""
    if not run_ids:
        return []
    waiting = sa.select(dependencies.c.run_id, dependencies.c.upstream_id).join_from(
        dependencies, runs, (runs.c.id == dependencies.c.run_id) & runs.c.finished_at.is_(None)
    )
    found = waiting.where(dependencies.c.upstream_id.in_(run_ids)).cte("found", recursive=True)
    found = found.union(waiting.join(found, dependencies.c.upstream_id == found.c.run_id))
    return [(run_id, upstream) for run_id, upstream in tx.execute(sa.select(found).limit(limit))]


def doomed_by(tx: Transaction, run_ids: Sequence[str], limit: int) -> set[str]:
    """Return the unfinished runs that need one of these to succeed, by itself or as a row of its sweep."""
    row, found = runs.alias("sweep_row"), set[str]()
    waiting = sa.select(runs.c.id).join_from(dependencies, runs, runs.c.id == dependencies.c.run_id)
    for chunk in in_chunks(run_ids):
        their_sweeps = sa.select(SWEEP_PREFIX + row.c.sweep_id).where(row.c.id.in_(chunk))
        of_sweeps = dependencies.c.upstream_id.in_(their_sweeps) & runs.c.despite_failures.is_(None)
        for link in (dependencies.c.upstream_id.in_(chunk), of_sweeps):
            found.update(tx.execute(waiting.where(link, runs.c.finished_at.is_(None)).limit(limit)).scalars())
    return found


def upstreams_of(tx: Transaction, run_id: str) -> list[str]:
    query = sa.select(dependencies.c.upstream_id).where(dependencies.c.run_id == run_id)
    return list(tx.execute(query.order_by(dependencies.c.position)).scalars())


def comes_after(tx: Transaction, run_id: str, upstream: Run) -> bool:
    """Return whether the run comes after that run, or after its sweep."""
    names = [upstream.id, f"{SWEEP_PREFIX}{upstream.sweep_id or ''}"]
    query = sa.select(
        sa.exists().where(dependencies.c.run_id == run_id, dependencies.c.upstream_id.in_(names))
    )
    return bool(tx.execute(query).scalar())


def awaited_sweeps(tx: Transaction) -> list[str]:
    query = sa.select(pending := dependencies.c.pending_sweep).where(pending.is_not(None)).distinct()
    is_waiting = sa.exists().where(runs.c.id == dependencies.c.run_id, runs.c.finished_at.is_(None))
    return list(tx.execute(query.where(is_waiting)).scalars())


def count_of(tx: Transaction, run_id: str) -> int:
    last = sa.select(sa.func.max(dependencies.c.position) + 1).where(dependencies.c.run_id == run_id)
    return tx.execute(last).scalar() or 0


def latest_upstreams(tx: Transaction, run_ids: Sequence[str]) -> dict[str, list[str]]:
    """Return the runs that each of these came after. A run that was retried is replaced by its last retry."""
    upstreams = {run_id: upstreams_of(tx, run_id) for run_id in run_ids}
    latest = {each: each for listed in upstreams.values() for each in listed}
    query = sa.select(runs.c.id, runs.c.retried_by).where(runs.c.retried_by.is_not(None))
    while later := {
        row.id: row.retried_by
        for chunk in in_chunks(list(latest.values()))
        for row in tx.execute(query.where(runs.c.id.in_(chunk)))
    }:
        latest = {first: later.get(last, last) for first, last in latest.items()}
    return {run_id: [latest[each] for each in listed] for run_id, listed in upstreams.items()}
