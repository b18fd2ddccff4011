"""Jobs that ended without deciding their runs, which therefore go back to their queues."""

import math
from collections.abc import Mapping, Sequence

from msgspec import structs

from nexus.admission.lanes import Lane
from nexus.controllers.memory import plan_after_kill, was_killed
from nexus.runs.jobs import Condition, JobResult, JobState, Reason
from nexus.runs.pooled_outcomes import pause_after
from nexus.runs.records import AttemptId, RetryBudget, Run
from nexus.runtime.context import Context
from nexus.store.database import Transaction
from nexus.store.queries import runs
from nexus.store.queries.attempts import Recorded
from nexus.store.transitions.attempts.requeue import Requeue
from nexus.templates.configuration import Configuration
from nexus.templates.jobs.render import full_retry_budget


def plan_requeues(
    tx: Transaction, context: Context, jobs: Sequence[JobState], recorded: Mapping[AttemptId, Recorded]
) -> tuple[list[Requeue], list[JobState]]:
    """Return the attempts to requeue, and the other Jobs as they are to be judged."""
    suspects = {
        job.attempt.run_id
        for job in jobs
        if not recorded[job.attempt].run_is_final
        and (
            was_killed(job)
            or _is_undecided(job, recorded[job.attempt])
            or _is_failed_gang(job, recorded[job.attempt])
        )
    }
    by_id, planned, others = runs.get_many(tx, list(suspects)), list[Requeue](), list[JobState]()
    for job in jobs:
        plan = None
        if run := by_id.get(job.attempt.run_id):
            configuration = context.configuration(run.configuration_id)
            plan = plan_after_kill(tx, run, configuration, job) if was_killed(job) else None
            if not plan and _is_undecided(job, recorded[job.attempt]):
                plan = _plan_undecided(tx, run, configuration, job, recorded[job.attempt])
            elif not plan and _is_failed_gang(job, recorded[job.attempt]):
                plan = _plan_gang_restart(tx, run, configuration, job)
        if not plan:
            others.append(job)
        elif plan.retry_budget and plan.retry_budget.seconds == 0:
            others.append(structs.replace(job, result=JobResult.OUT_OF_TIME))
        elif plan.retry_budget and plan.retry_budget.retries < 0:
            others.append(structs.replace(job, result=JobResult.OUT_OF_RETRIES, message=None))
        else:
            planned.append(plan)
    return planned, others


def _is_undecided(job: JobState, recorded: Recorded) -> bool:
    # After `nexus restore`, an operator decides about a run whose outcome the backup does not have.
    is_unknown = job.result in (JobResult.REPORT_LOST, JobResult.UNKNOWN) or (job.gone and not job.result)
    is_held = recorded.is_restored and is_unknown and recorded.result_due_at is None
    # Even a Job that ended before the signal came is no success, since its report has been ignored.
    is_stopped = bool(recorded.interruption and (job.result or job.gone))
    return is_held or is_stopped or job.result is JobResult.INTERRUPTED


def _is_failed_gang(job: JobState, recorded: Recorded) -> bool:
    return bool(recorded.replicas) and job.result in (JobResult.FATAL_EXIT, JobResult.OUT_OF_RETRIES)


def _plan_undecided(
    tx: Transaction, run: Run, configuration: Configuration, job: JobState, recorded: Recorded
) -> Requeue:
    left = run.retry_budget or full_retry_budget(configuration.spec)
    if recorded.interruption:
        news = "has stopped, and the run is back in its queue. That costs no retry."
        # The Job's own count may include the exit that we caused. The time is not counted either, or
        # preemptions could make a run miss a deadline that it would otherwise have met.
        left = RetryBudget(max(0, left.retries - recorded.failures), left.seconds)
    elif job.result is JobResult.INTERRUPTED:
        news = "was stopped by its cluster, so its exit code 0 is no success. That costs no retry."
        seconds = left.seconds and max(1, math.ceil(left.seconds - _spent(tx, run)))
        left = RetryBudget(max(0, left.retries - (0 if recorded.replicas else job.failures)), seconds)
    else:
        news = "ended after the backup was made, and its outcome is not in the restored database."
    return _requeue(run, configuration, news, left)


def _plan_gang_restart(
    tx: Transaction, run: Run, configuration: Configuration, job: JobState
) -> Requeue | None:
    """Apply the rules that Kubernetes applies to a single pod. Return None after a fatal exit code."""
    left, codes = (
        run.retry_budget or full_retry_budget(configuration.spec),
        configuration.spec.error_handling_behaviour,
    )
    condition = job.condition or Condition(Reason.EXIT, "")
    is_evicted = condition.kind is Reason.EVICTION
    if condition.exit_code in codes.fatal_exit_codes and not is_evicted:
        return None
    is_free = is_evicted or condition.exit_code in codes.transient_exit_codes
    member = "a member" if condition.rank is None else f"rank {condition.rank}"
    what = (
        "was evicted"
        if is_evicted
        else f"exited with code {condition.exit_code}"
        if condition.exit_code
        else "failed"
    )
    news = f"ended because {member} {what}. All members start again." + " That costs no retry." * is_free
    # Each attempt takes at least a second off the deadline, so that transient failures come to an end.
    seconds = left.seconds and max(0, left.seconds - math.ceil(_spent(tx, run) or 1))
    left = RetryBudget(left.retries - (not is_free), seconds)
    return structs.replace(_requeue(run, configuration, news, left), pause=pause_after(job.attempt.number))


def _spent(tx: Transaction, run: Run) -> float:
    return tx.now - ((run.attempt and run.attempt.launched_at) or tx.now)


def _requeue(run: Run, configuration: Configuration, news: str, left: RetryBudget) -> Requeue:
    assert run.attempt
    lane, attempt = Lane.of(run.queue, configuration, run.depth), run.attempt
    return Requeue(attempt.id, attempt.shard, lane.key, f"Attempt {attempt.id.number} {news}", left)
