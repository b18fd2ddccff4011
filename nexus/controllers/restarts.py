"""Jobs that ended without deciding their runs, which therefore go back to their queues."""

import math
from collections.abc import Sequence

from nexus.admission.lanes import Lane
from nexus.runs.jobs import JobResult, JobState
from nexus.runs.records import RetryBudget
from nexus.runtime.context import Context
from nexus.store.database import Transaction
from nexus.store.queries import runs
from nexus.store.transitions import restarts
from nexus.store.transitions.attempts import Recorded
from nexus.store.transitions.resizing import Change
from nexus.templates.job import full_retry_budget


def is_undecided(job: JobState, recorded: Recorded) -> bool:
    if recorded.run_is_final:
        return False
    # After `nexus restore`, an operator decides about a run whose outcome the backup does not have.
    is_unknown = job.result in (JobResult.REPORT_LOST, JobResult.UNKNOWN) or (job.gone and not job.result)
    is_held = recorded.is_restored and is_unknown and recorded.result_due_at is None
    return is_held or job.result is JobResult.INTERRUPTED


def restart_undecided(tx: Transaction, context: Context, jobs: Sequence[JobState]) -> None:
    by_id, planned = runs.get_many(tx, [job.attempt.run_id for job in jobs]), []
    for job in jobs:
        run = by_id[job.attempt.run_id]
        configuration = context.configuration(run.configuration_id)
        left = run.retry_budget or full_retry_budget(configuration.spec)
        if job.result is JobResult.INTERRUPTED:
            news = "was stopped by its cluster, so its exit code 0 is no success. That costs no retry."
            spent = tx.now - ((run.attempt and run.attempt.launched_at) or tx.now)
            seconds = left.seconds and max(1, math.ceil(left.seconds - spent))
            left = RetryBudget(max(0, left.retries - job.failures), seconds)
        else:
            news = "ended after the backup was made, and its outcome is not in the restored database."
        lane = Lane.of(run.queue, configuration, run.depth)
        change = Change(configuration, lane.key, f"Attempt {job.attempt.number} {news}")
        planned.append(restarts.Restart(job, change, left))
    restarts.restart(tx, planned)
