"""The links between runs and the runs that they come after, which `accept` and `finish` keep current."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from nexus.runs.stages import Stage
from nexus.store.bulk import insert_new
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries.dependencies import DependencyState
from nexus.store.schema import dependencies, runs


def add(tx: Transaction, upstreams_by_run: Mapping[str, Sequence[str]]) -> None:
    """Marking an upstream run locks it. So either we see its end, or its end sees the mark and these rows."""
    upstream_ids = sorted({run_id for each in upstreams_by_run.values() for run_id in each})
    mark = runs.update().values(has_dependents=True).returning(runs.c.id, runs.c.stage, runs.c.dry_run)
    states = {
        run_id: DependencyState.BROKEN if is_dry_run else _state_of(Stage(stage))  # A dry run did no work.
        for chunk in in_chunks(upstream_ids)
        for run_id, stage, is_dry_run in tx.execute(mark.where(runs.c.id.in_(chunk)))
    }
    rows = [
        (run_id, position, upstream_id, int(states.get(upstream_id, DependencyState.BROKEN)))
        for run_id, upstreams in upstreams_by_run.items()
        for position, upstream_id in enumerate(upstreams)
    ]
    insert_new(tx, dependencies, ("run_id", "position", "upstream_id", "standing"), rows)


def note_end(tx: Transaction, upstream_ids: Sequence[str], stage: Stage) -> None:
    """Have the gates checked of the runs that come after these, which have just finished."""
    for chunk in in_chunks(upstream_ids):
        on_these = dependencies.c.upstream_id.in_(chunk)
        tx.execute(dependencies.update().where(on_these).values(standing=int(_state_of(stage))))
        is_dependent = runs.c.id.in_(sa.select(dependencies.c.run_id).where(on_these))
        tx.execute(runs.update().where(is_dependent, runs.c.finished_at.is_(None)).values(review_at=tx.now))


def _state_of(stage: Stage) -> DependencyState:
    if not stage.is_final:
        return DependencyState.PENDING
    return DependencyState.MET if stage is Stage.COMPLETED else DependencyState.BROKEN
