"""Plan the next attempt, with more memory, of a run that was killed for using too much."""

import math

from nexus.admission.lanes import Lane
from nexus.runs.jobs import KILLED, JobResult, JobState, Reason
from nexus.runs.records import RetryBudget, Run
from nexus.service.attempts.growth import more_memory
from nexus.store.database import Transaction
from nexus.store.transitions.attempts.requeue import Requeue
from nexus.templates import memory
from nexus.templates.configuration import Configuration
from nexus.templates.jobs.render import full_retry_budget


def was_killed(job: JobState) -> bool:
    if not job.condition or job.gone or job.result in (JobResult.SUCCEEDED, JobResult.OUT_OF_TIME):
        return False
    if job.is_marked_finished:
        return False
    is_sigkill = job.result is JobResult.FATAL_EXIT and job.condition.exit_code == KILLED
    return is_sigkill or job.condition.kind is Reason.OUT_OF_MEMORY


def plan_after_kill(tx: Transaction, run: Run, configuration: Configuration, job: JobState) -> Requeue | None:
    """Return None unless the Job's failure policy left this SIGKILL to us. The retries may be below zero."""
    assert run.attempt
    now, launched_at = tx.now, run.attempt.launched_at
    spec, number = configuration.spec, job.attempt.number
    had = run.retry_budget or full_retry_budget(spec)
    seconds = had.seconds and math.ceil(had.seconds - (now - (launched_at or now)))
    if not memory.next_size(spec) or (seconds is not None and seconds <= 0):
        return None
    if job.condition and job.condition.kind is Reason.OUT_OF_MEMORY:
        if not (growth := more_memory(tx, run.queue, configuration)):
            return None
        configuration, news, recommendation = growth.configuration, growth.news, growth.recommendation
        failures = max(0, job.failures - 1)  # The kill itself costs no retry.
    elif KILLED in spec.error_handling_behaviour.fatal_exit_codes:
        return None
    else:
        news = f"exited with code {KILLED}, but not for want of memory. It is retried as it was."
        failures, recommendation = max(1, job.failures), None
    lane = Lane.of(run.queue, configuration, run.depth)
    retry_budget = RetryBudget(had.retries - failures, seconds)
    message = f"Attempt {number} {news}"
    return Requeue(
        job.attempt, run.attempt.shard, lane.key, message, retry_budget, configuration, recommendation
    )
