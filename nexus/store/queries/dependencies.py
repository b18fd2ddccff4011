"""Which runs are to start after which, and how each of those stands."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

import sqlalchemy as sa

from nexus.runs.stages import Stage
from nexus.store.bulk import insert_new
from nexus.store.database import Transaction, in_chunks
from nexus.store.schema import dependencies, runs


class DependencyState(IntEnum):
    """The lowest among a run's dependencies decides."""

    BROKEN = 0
    PENDING = 1
    MET = 2


def add(tx: Transaction, upstreams_by_run: Mapping[str, Sequence[str]]) -> None:
    """Marking an upstream run locks it. So either we see its end, or its end sees the mark and these rows."""
    upstream_ids = sorted({run_id for each in upstreams_by_run.values() for run_id in each})
    mark = runs.update().values(has_dependents=True).returning(runs.c.id, runs.c.stage, runs.c.dry_run)
    standings = {
        run_id: DependencyState.BROKEN if is_dry_run else _standing(Stage(stage))  # A dry run did no work.
        for chunk in in_chunks(upstream_ids)
        for run_id, stage, is_dry_run in tx.execute(mark.where(runs.c.id.in_(chunk)))
    }
    rows = [
        (run_id, position, upstream_id, int(standings.get(upstream_id, DependencyState.BROKEN)))
        for run_id, upstreams in upstreams_by_run.items()
        for position, upstream_id in enumerate(upstreams)
    ]
    insert_new(tx, dependencies, ("run_id", "position", "upstream_id", "standing"), rows)


def note_end(tx: Transaction, upstream_ids: Sequence[str], stage: Stage) -> None:
    """Puts their dependents up for review."""
    for chunk in in_chunks(upstream_ids):
        on_these = dependencies.c.upstream_id.in_(chunk)
        tx.execute(dependencies.update().where(on_these).values(standing=int(_standing(stage))))
        is_dependent = runs.c.id.in_(sa.select(dependencies.c.run_id).where(on_these))
        tx.execute(runs.update().where(is_dependent, runs.c.finished_at.is_(None)).values(review_at=tx.now))


def obstacles(tx: Transaction, run_ids: Sequence[str]) -> dict[str, tuple[str, DependencyState]]:
    """For each run that has one: a dependency that is broken or, failing that, one that is pending."""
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
    """The unfinished runs that wait for these, directly or not, nearest first, with their upstreams."""
    if not run_ids:
        return []
    waiting = sa.select(dependencies.c.run_id, dependencies.c.upstream_id).join_from(
        dependencies, runs, (runs.c.id == dependencies.c.run_id) & runs.c.finished_at.is_(None)
    )
    found = waiting.where(dependencies.c.upstream_id.in_(run_ids)).cte("found", recursive=True)
    found = found.union(waiting.join(found, dependencies.c.upstream_id == found.c.run_id))
    return [(run_id, upstream) for run_id, upstream in tx.execute(sa.select(found).limit(limit))]


def upstreams_of(tx: Transaction, run_id: str) -> list[str]:
    query = sa.select(dependencies.c.upstream_id).where(dependencies.c.run_id == run_id)
    return list(tx.execute(query.order_by(dependencies.c.position)).scalars())


def count_of(tx: Transaction, run_id: str) -> int:
    last = sa.select(sa.func.max(dependencies.c.position) + 1).where(dependencies.c.run_id == run_id)
    return tx.execute(last).scalar() or 0


def _standing(stage: Stage) -> DependencyState:
    if not stage.is_final:
        return DependencyState.PENDING
    return DependencyState.MET if stage is Stage.COMPLETED else DependencyState.BROKEN
