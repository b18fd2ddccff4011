"""Jobs that ended without deciding their runs, which therefore go back to their queues."""

import math
from collections.abc import Mapping, Sequence

from msgspec import structs

from nexus.admission.lanes import Lane
from nexus.controllers.memory import plan_after_kill, was_killed
from nexus.runs.jobs import JobResult, JobState
from nexus.runs.records import AttemptId, RetryBudget, Run
from nexus.runtime.context import Context
from nexus.store.database import Transaction
from nexus.store.queries import runs
from nexus.store.queries.attempts import Recorded
from nexus.store.transitions.requeue import Requeue
from nexus.templates.configuration import Configuration
from nexus.templates.job import full_retry_budget


def plan_requeues(
    tx: Transaction, context: Context, jobs: Sequence[JobState], recorded: Mapping[AttemptId, Recorded]
) -> tuple[list[Requeue], list[JobState]]:
    """Return the attempts to requeue, and the other Jobs as they are to be judged."""
    suspects = {
        job.attempt.run_id
        for job in jobs
        if not recorded[job.attempt].run_is_final
        and (was_killed(job) or _is_undecided(job, recorded[job.attempt]))
    }
    by_id, planned, others = runs.get_many(tx, list(suspects)), list[Requeue](), list[JobState]()
    for job in jobs:
        plan = None
        if run := by_id.get(job.attempt.run_id):
            configuration = context.configuration(run.configuration_id)
            plan = plan_after_kill(tx, run, configuration, job) if was_killed(job) else None
            if not plan and _is_undecided(job, recorded[job.attempt]):
                plan = _plan_undecided(tx, run, configuration, job)
        if not plan:
            others.append(job)
        elif plan.retry_budget and plan.retry_budget.retries < 0:
            others.append(structs.replace(job, result=JobResult.OUT_OF_RETRIES, message=None))
        else:
            planned.append(plan)
    return planned, others


def _is_undecided(job: JobState, recorded: Recorded) -> bool:
    # After `nexus restore`, an operator decides about a run whose outcome the backup does not have.
    is_unknown = job.result in (JobResult.REPORT_LOST, JobResult.UNKNOWN) or (job.gone and not job.result)
    is_held = recorded.is_restored and is_unknown and recorded.result_due_at is None
    return is_held or job.result is JobResult.INTERRUPTED


def _plan_undecided(tx: Transaction, run: Run, configuration: Configuration, job: JobState) -> Requeue:
    assert run.attempt
    left = run.retry_budget or full_retry_budget(configuration.spec)
    if job.result is JobResult.INTERRUPTED:
        news = "was stopped by its cluster, so its exit code 0 is no success. That costs no retry."
        spent = tx.now - (run.attempt.launched_at or tx.now)
        seconds = left.seconds and max(1, math.ceil(left.seconds - spent))
        left = RetryBudget(max(0, left.retries - job.failures), seconds)
    else:
        news = "ended after the backup was made, and its outcome is not in the restored database."
    lane = Lane.of(run.queue, configuration, run.depth)
    return Requeue(job.attempt, run.attempt.shard, lane.key, f"Attempt {job.attempt.number} {news}", left)
