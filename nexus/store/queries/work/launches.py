"""Attempts whose Job is to be created."""

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.records import AttemptId, Run
from nexus.runs.stages import WITH_LIVE_JOB, AttemptState
from nexus.store.database import Transaction, unindexed
from nexus.store.queries import runs as run_queries
from nexus.store.schema import attempts, runs
from nexus.templates.jobs.render import OwnerJob

# A create has ended, one way or another, this long after its launcher read that it was due.
LAUNCH_SECONDS = 20

IS_DUE = (attempts.c.state == AttemptState.ASSIGNED) & (attempts.c.due_at <= sa.bindparam("now"))
_DUE = (
    sa.select(runs.c.id, attempts.c.number)
    .join_from(attempts, runs)
    .where(IS_DUE, attempts.c.shard == sa.bindparam("shard"))
    .order_by(attempts.c.due_at, runs.c.rank, attempts.c.run_seq)
    .limit(sa.bindparam("limit"))
)

_LiveJobs = dict[tuple[str, str | None], OwnerJob]  # The keys are a run's id and its Job's namespace.


class Launch(Struct, frozen=True):
    run: Run
    attempt: AttemptId
    owner: OwnerJob | None
    expires_at: float

    @property
    def namespace(self) -> str | None:
        return self.run.attempt.namespace if self.run.attempt else None


def due(tx: Transaction, shard: str, limit: int) -> list[Launch]:
    found = [AttemptId(*row) for row in tx.execute(_DUE, {"shard": shard, "now": tx.now, "limit": limit})]
    by_id = run_queries.get_many(tx, [attempt.run_id for attempt in found])
    owners = _live_jobs(tx, shard, {run.parent.run_id for run in by_id.values() if run.parent})
    return [
        Launch(run, attempt, _owner_of(run, owners), tx.now + LAUNCH_SECONDS)
        for attempt in found
        if (run := by_id.get(attempt.run_id)) and run.is_live(attempt)
    ]


def _owner_of(run: Run, live_jobs: _LiveJobs) -> OwnerJob | None:
    """Kubernetes deletes a Job whose owner is in another namespace."""
    return live_jobs.get((run.parent.run_id, run.attempt.namespace)) if run.parent and run.attempt else None


def _live_jobs(tx: Transaction, shard: str, run_ids: set[str]) -> _LiveJobs:
    if not run_ids:
        return {}
    query = (
        sa.select(runs.c.id, *attempts.c["number", "job_uid", "namespace"])
        .join_from(attempts, runs)
        .where(runs.c.id.in_(run_ids), attempts.c.shard == shard)
        .where(unindexed(attempts.c.state).in_(WITH_LIVE_JOB))
    )
    return {
        (row.id, row.namespace): OwnerJob(AttemptId(row.id, row.number).job_name, row.job_uid)
        for row in tx.execute(query)
    }
