"""Running again, with more memory, a run that was killed for using too much."""

import math
from collections.abc import Sequence

from msgspec import structs

from nexus.admission.lanes import Lane
from nexus.admission.queues import never_within_quota
from nexus.runs.jobs import KILLED, JobResult, JobState, Reason
from nexus.runs.records import RetryBudget, Run
from nexus.runtime.context import Context, Controller
from nexus.store.queries import runs
from nexus.store.queries.fleet import queues
from nexus.store.queries.recommendations import MemoryRecommendation
from nexus.store.transitions import restarts
from nexus.store.transitions.resizing import Change
from nexus.store.transitions.restarts import Restart
from nexus.templates import memory
from nexus.templates.job import full_retry_budget


def restart_killed(context: Context, shard: str, jobs: Sequence[JobState]) -> list[JobState]:
    """Return the Jobs as they are to be judged. A restarted one's attempt is no longer live, so it is not."""
    killed = [job for job in jobs if _was_killed(job)]
    if not killed:
        return list(jobs)
    by_id = context.database.read(runs.get_many, [job.attempt.run_id for job in killed])
    planned, spent = [], set()
    for job in killed:
        run = by_id.get(job.attempt.run_id)
        if not (run and run.is_live(job.attempt) and run.attempt and run.attempt.shard == shard):
            continue
        restart = _plan(context, run, job, run.attempt.launched_at)
        if restart and restart.retry_budget.retries < 0:
            spent.add(job.uid)
        elif restart:
            planned.append(restart)
    if planned:
        context.write(restarts.restart, planned)
        context.notifier.notify(Controller.SCHEDULE)
        context.notifier.notify(Controller.CLEAN_UP, shard)
    return [
        structs.replace(job, result=JobResult.OUT_OF_RETRIES, message=None) if job.uid in spent else job
        for job in jobs
    ]


def _was_killed(job: JobState) -> bool:
    if not job.condition or job.gone or job.result in (JobResult.SUCCEEDED, JobResult.OUT_OF_TIME):
        return False
    if job.is_marked_finished:
        return False
    is_sigkill = job.result is JobResult.FATAL_EXIT and job.condition.exit_code == KILLED
    return is_sigkill or job.condition.kind is Reason.OUT_OF_MEMORY


def _plan(context: Context, run: Run, job: JobState, launched_at: float | None) -> Restart | None:
    """Only for a Job whose SIGKILL Kubernetes was told to leave to us."""
    configuration, now = context.configuration(run.configuration_id), context.database.clock()
    spec, number = configuration.spec, job.attempt.number
    had = run.retry_budget or full_retry_budget(spec)
    seconds = had.seconds and math.ceil(had.seconds - (now - (launched_at or now)))
    if not (size := memory.next_size(spec)) or (seconds is not None and seconds <= 0):
        return None
    if job.condition and job.condition.kind is Reason.OUT_OF_MEMORY:
        before, configuration = memory.limit_of(spec), memory.resized(configuration, size)
        limits = context.database.read(queues.loads, [])[run.queue].limits
        if never_within_quota(run.queue, limits, configuration):
            return None
        news = f"ran out of memory at {memory.in_units(before)}. The next gets {memory.in_units(size)}."
        failures = max(0, job.failures - 1)  # The kill itself costs no retry.
        recommendation = (
            MemoryRecommendation(run.algorithm, spec.container.reference, size)
            if memory.takes_recommendations(configuration)
            else None
        )
    elif KILLED in spec.error_handling_behaviour.fatal_exit_codes:
        return None
    else:
        news = f"exited with code {KILLED}, but not for want of memory. It is retried as it was."
        failures, recommendation = max(1, job.failures), None
    lane = Lane.of(run.queue, configuration, run.depth)
    return Restart(
        job,
        Change(configuration, lane.key, f"Attempt {number} {news}"),
        RetryBudget(had.retries - failures, seconds),
        recommendation,
    )
