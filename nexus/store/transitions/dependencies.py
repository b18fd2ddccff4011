"""The links between runs and the runs that they come after, which `accept` and `finish` keep current."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from nexus.runs.records import SWEEP_PREFIX
from nexus.runs.stages import Stage
from nexus.store.bulk import insert_new
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries import sweeps
from nexus.store.queries.relations.dependencies import DependencyState
from nexus.store.schema import dependencies, runs


def add(tx: Transaction, upstreams_by_run: Mapping[str, Sequence[str]]) -> None:
    """Marking an upstream run locks it. So either we see its end, or its end sees the mark and these rows."""
    upstream_ids = sorted({run_id for each in upstreams_by_run.values() for run_id in each})
    sweep_ids = {
        each: each.removeprefix(SWEEP_PREFIX) for each in upstream_ids if each.startswith(SWEEP_PREFIX)
    }
    mark = runs.update().values(has_dependents=True).returning(runs.c.id, runs.c.stage, runs.c.dry_run)
    states = {
        run_id: DependencyState.BROKEN if is_dry_run else _state_of(Stage(stage))  # A dry run did no work.
        for chunk in in_chunks(upstream_ids)
        for run_id, stage, is_dry_run in tx.execute(mark.where(runs.c.id.in_(chunk)))
    }
    states |= dict.fromkeys(sweep_ids, DependencyState.PENDING)  # The gates' controller watches the sweeps.
    rows = [
        (
            run_id,
            position,
            upstream_id,
            int(states.get(upstream_id, DependencyState.BROKEN)),
            sweep_ids.get(upstream_id),
        )
        for run_id, upstreams in upstreams_by_run.items()
        for position, upstream_id in enumerate(upstreams)
    ]
    insert_new(tx, dependencies, ("run_id", "position", "upstream_id", "standing", "pending_sweep"), rows)


def note_end(tx: Transaction, upstream_ids: Sequence[str], stage: Stage) -> None:
    """Have the gates checked of the runs that come after these, which have just finished."""
    for chunk in in_chunks(upstream_ids):
        on_these = dependencies.c.upstream_id.in_(chunk)
        tx.execute(dependencies.update().where(on_these).values(standing=int(_state_of(stage))))
        is_dependent = runs.c.id.in_(sa.select(dependencies.c.run_id).where(on_these))
        tx.execute(runs.update().where(is_dependent, runs.c.finished_at.is_(None)).values(review_at=tx.now))


def note_end_of_sweep(tx: Transaction, sweep_id: str) -> None:
    """If the sweep has finished, have the gates checked of the runs that come after it.

    Those runs are read before the rows, so that none is judged by how the sweep stood before its submission.
    """
    is_pending = dependencies.c.pending_sweep == sweep_id
    waiting = sa.select(runs.c.id, runs.c.despite_failures).join_from(
        dependencies, runs, runs.c.id == dependencies.c.run_id
    )
    dependents = tx.execute(waiting.where(is_pending)).all()
    sweep = sweeps.get(tx, sweep_id)
    progress = sweeps.final_progress(tx, sweep) if sweep else None
    if sweep and not progress:
        return
    has_succeeded = progress is not None and progress.stages.keys() <= {Stage.COMPLETED}
    met = {row.id for row in dependents if has_succeeded or (progress and row.despite_failures)}
    broken = {row.id for row in dependents} - met
    for run_ids, state in ((met, DependencyState.MET), (broken, DependencyState.BROKEN)):
        for chunk in in_chunks(sorted(run_ids)):
            these = dependencies.update().where(dependencies.c.run_id.in_(chunk), is_pending)
            tx.execute(these.values(standing=int(state), pending_sweep=None))
            unfinished = runs.update().where(runs.c.id.in_(chunk), runs.c.finished_at.is_(None))
            tx.execute(unfinished.values(review_at=tx.now))


def _state_of(stage: Stage) -> DependencyState:
    if not stage.is_final:
        return DependencyState.PENDING
    return DependencyState.MET if stage is Stage.COMPLETED else DependencyState.BROKEN
