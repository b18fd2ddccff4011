"""The transaction that brings attempts into line with a batch of Jobs' states."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from nexus.controllers.requeues import plan_requeues
from nexus.metrics import Step
from nexus.runs.accounting.usage import with_spans
from nexus.runs.events import EventKind
from nexus.runs.job_results import judged, patience
from nexus.runs.jobs import Condition, JobResult, JobState, Reason
from nexus.runs.records import AttemptId
from nexus.runs.stages import LIVE, AttemptState
from nexus.runtime.context import Context, Periods
from nexus.store.database import Transaction
from nexus.store.queries import attempts, history
from nexus.store.queries.attempts import Recorded
from nexus.store.transitions import telemetry
from nexus.store.transitions.attempts import observe
from nexus.store.transitions.attempts.requeue import requeue
from nexus.store.transitions.attempts.stop import stop
from nexus.store.transitions.finish import apply_job_results, finish
from nexus.templates.jobs.labels import is_outdated, time_label

_Records = dict[AttemptId, Recorded]


@dataclass
class Findings:
    live: list[JobState] = field(default_factory=list)  # The Jobs of live attempts.
    strays: list[JobState] = field(default_factory=list)  # Jobs that are provably ours, and not wanted.
    unknown: list[JobState] = field(default_factory=list)
    has_starts: bool = False


def reconcile(tx: Transaction, shard: str, jobs: Sequence[JobState], context: Context) -> Findings:
    recorded = attempts.lock(tx, {job.attempt.run_id for job in jobs})
    findings = _sort(tx, shard, jobs, recorded)
    live = [_interpreted(job, recorded[job.attempt], context) for job in findings.live]

    # 1. Record the starts, and what failed pods last wrote.
    started = [
        job.attempt for job in live if job.started and recorded[job.attempt].state is not AttemptState.STARTED
    ]
    observe.mark_started(tx, started, recorded)
    findings.has_starts = bool(started)
    observe.note_images(tx, dict(_new_images(live, recorded, context)))
    requeues, others = plan_requeues(tx, context, live, recorded)
    restarting = {each.attempt for each in requeues}
    # The spans of a Job that has ended are stored with its end, which saves a statement.
    going_on = [job for job in live if job.attempt in restarting or not (job.ended or job.gone)]
    observe.note_spans(tx, _new_spans(going_on, recorded))
    last_lines = {
        job.attempt: job.condition.last_lines
        for job in live
        if job.condition
        and job.condition.last_lines
        and (job.result or job.gone or job.attempt in restarting)
    }
    observe.keep_last_lines(tx, last_lines)

    # 2. Requeue the runs that are to be tried again in a new Job, and stop the Jobs of finished runs.
    observe.set_notes(tx, {job.attempt: _note_of(job) for job in live if job.attempt in restarting})
    requeue(tx, requeues)
    stop(tx, [job.attempt.run_id for job in others if _would_start_again(job, recorded[job.attempt])])

    # 3. Record how the others stand.
    observe.set_failures(
        tx,
        {
            job.attempt: job.failures
            for job in others
            if job.failures > recorded[job.attempt].failures and not recorded[job.attempt].interruption
        },
    )
    _record_notes(tx, [job for job in others if not (job.result or job.gone)], recorded)
    over = [_with_record(job, recorded[job.attempt]) for job in others if job.result or job.gone]
    _record_results(tx, over, recorded, context.periods)
    return findings


def _record_results(tx: Transaction, jobs: Sequence[JobState], recorded: _Records, periods: Periods) -> None:
    """A Job's result waits for a report that may be on its way. One that need not wait ends its run now."""

    def due_at(job: JobState) -> float:
        # A runner reports nothing of its own, and the runs that it held are waiting for its outcome.
        return tx.now + patience(job, 0 if recorded[job.attempt].is_runner else periods.report_grace)

    results = [
        _pending(job, recorded[job.attempt], due_at(job))
        for job in jobs
        if not (recorded[job.attempt].run_is_final and (job.ended or job.gone))
    ]
    at_once = {
        each.attempt.run_id: each.outcome
        for each in results
        if each.outcome and each.due_at <= tx.now and recorded[each.attempt].result_due_at is None
    }
    stored = [each for each in results if each.attempt.run_id not in at_once]
    observe.store_job_results(tx, stored)
    # A Job that has gone may have left pods, so it is cleaned up at once.
    kept_for = {job.attempt: 0 if job.gone else periods.keep_jobs for job in jobs if job.gone or job.ended}
    usage = {job.attempt: job.usage for job in jobs if job.usage}
    observe.mark_ended(tx, kept_for, recorded, usage, _new_spans(jobs, recorded))
    began_at = [recorded[job.attempt].started_at or tx.now for job in jobs if job.ended and job.started]
    telemetry.passed(tx, Step.RUN, began_at)
    stop(
        tx,
        [job.attempt.run_id for job in jobs if job.attempt.run_id in at_once and job.attempt not in kept_for],
    )
    finish(tx, at_once)
    if due := [each.attempt.run_id for each in stored if each.due_at <= tx.now]:
        apply_job_results(tx, due)


def _new_spans(jobs: Sequence[JobState], recorded: _Records) -> dict[AttemptId, str]:
    spans = ((job.attempt, with_spans(recorded[job.attempt].spans, job.spans)) for job in jobs if job.spans)
    return {attempt: new for attempt, new in spans if new and new != recorded[attempt].spans}


def _new_images(
    jobs: Sequence[JobState], recorded: _Records, context: Context
) -> Iterator[tuple[AttemptId, tuple[str, str]]]:
    for job in jobs:
        if job.image_digest and job.image_digest != recorded[job.attempt].image_digest:
            spec = context.configuration(recorded[job.attempt].configuration_id).spec
            yield job.attempt, (spec.container.reference, job.image_digest)


def _sort(tx: Transaction, shard: str, jobs: Sequence[JobState], recorded: _Records) -> Findings:
    findings = Findings()
    adopted: dict[AttemptId, str] = {}
    for job in jobs:
        attempt = recorded.get(job.attempt)
        if attempt is None or attempt.shard != shard:
            findings.unknown += [] if job.gone or attempt else [job]
            continue
        # The watch often sees a Job before its launcher has recorded it.
        is_unrecorded = attempt.state is AttemptState.ASSIGNED
        is_new = is_unrecorded and not is_outdated(job.assigned_at, time_label(attempt.assigned_at))
        uid = adopted.setdefault(job.attempt, job.uid) if is_new else attempt.job_uid
        if job.uid != uid or attempt.state is AttemptState.REMOVED:
            findings.strays += [] if job.gone else [job]
        elif attempt.state in LIVE:
            findings.live.append(job)
    observe.record_jobs(tx, adopted, recorded)
    return findings


def _interpreted(job: JobState, recorded: Recorded, context: Context) -> JobState:
    """Return the Job with the result that follows from its run, where that differs from the shard's."""
    if recorded.run_is_final:  # The result then says only that the Job is over.
        return structs.replace(job, result=JobResult.UNKNOWN) if job.result is JobResult.INTERRUPTED else job
    if job.is_marked_finished:  # A Job is marked only after its run's end has been committed.
        return structs.replace(job, result=JobResult.REPORT_LOST)
    is_exit_0 = job.result in (JobResult.SUCCEEDED, JobResult.UNKNOWN)
    if is_exit_0 and context.configuration(recorded.configuration_id).spec.requires_result:
        return structs.replace(job, result=JobResult.NO_RESULT)
    return job


def _would_start_again(job: JobState, recorded: Recorded) -> bool:
    """Return whether the Job of a finished run has no running container, and is about to start one."""
    is_idle = job.condition is not None or not (job.started or recorded.started_at)
    return recorded.run_is_final and is_idle and not (job.result or job.gone)


def _note_of(job: JobState) -> tuple[str | None, Reason | None]:
    return (job.condition.text, job.condition.kind) if job.condition else (job.message, None)


def _record_notes(tx: Transaction, jobs: Sequence[JobState], recorded: _Records) -> None:
    changed = {
        job.attempt: note
        for job in jobs
        if (note := _note_of(job)) != (recorded[job.attempt].note, recorded[job.attempt].reason_code)
    }
    observe.set_notes(tx, changed)
    with_new_reason: dict[str, list[str]] = defaultdict(list)
    for attempt, (text, reason) in changed.items():
        if text and reason not in (None, recorded[attempt].reason_code):
            with_new_reason[text].append(attempt.run_id)
    for text, run_ids in with_new_reason.items():
        history.append(tx, EventKind.CONDITION, run_ids, text, unless_finished=True)


def _with_record(job: JobState, recorded: Recorded) -> JobState:
    """Add what we saw earlier of pods that have since been deleted, as they are at a deadline."""
    condition = job.condition
    if not condition and job.result is JobResult.OUT_OF_TIME and recorded.reason_code:
        condition = Condition(Reason(recorded.reason_code), f"When last seen: {recorded.note}")
    has_started = job.started or recorded.started_at is not None or recorded.has_run_before
    return structs.replace(job, started=has_started, condition=condition)


def _pending(job: JobState, recorded: Recorded, due_at: float) -> observe.PendingResult:
    if recorded.result_due_at is None:
        return observe.PendingResult(job.attempt, judged(job), due_at)
    # A Job that is deleted after its result has not vanished with an unknown outcome.
    return observe.PendingResult(
        job.attempt, judged(job) if job.result else None, min(due_at, recorded.result_due_at)
    )
