"""The transaction that brings attempts into line with a batch of Jobs' states."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import structs

from nexus.controllers.restarts import is_undecided, restart_undecided
from nexus.metrics import Step
from nexus.runs.job_results import judged, patience
from nexus.runs.jobs import Condition, JobResult, JobState, Reason
from nexus.runs.records import AttemptId
from nexus.runs.stages import LIVE, AttemptState
from nexus.runtime.context import Context
from nexus.store.database import Transaction
from nexus.store.queries import history, logs
from nexus.store.transitions import attempts, endings, job_results, launches, telemetry
from nexus.store.transitions.attempts import Recorded
from nexus.templates.labels import is_outdated, time_label

_Records = dict[AttemptId, Recorded]


@dataclass
class Findings:
    live: list[JobState] = field(default_factory=list)  # The Jobs of live attempts.
    strays: list[JobState] = field(default_factory=list)  # Provably ours, and not wanted.
    unknown: list[JobState] = field(default_factory=list)
    ended: endings.Endings = field(default_factory=endings.Endings)
    has_starts: bool = False
    has_ends: bool = False


def reconcile(tx: Transaction, shard: str, jobs: Sequence[JobState], context: Context) -> Findings:
    recorded = attempts.lock(tx, list({job.attempt.run_id for job in jobs}))
    findings = _sort(tx, shard, jobs, recorded)
    live = [_interpreted(job, recorded[job.attempt], context) for job in findings.live]
    if undecided := [job for job in live if is_undecided(job, recorded[job.attempt])]:
        restart_undecided(tx, context, undecided)
        live = [job for job in live if not is_undecided(job, recorded[job.attempt])]
    if unwanted := [job.attempt for job in live if _would_start_again(job, recorded[job.attempt])]:
        attempts.stop(tx, unwanted)
    started = [
        job.attempt for job in live if job.started and recorded[job.attempt].state is not AttemptState.STARTED
    ]
    attempts.mark_started(tx, started)
    telemetry.passed(tx, Step.START, [recorded[attempt].launched_at or tx.now for attempt in started])
    attempts.set_failures(
        tx, {job.attempt: job.failures for job in live if job.failures > recorded[job.attempt].failures}
    )
    _record_notes(tx, [job for job in live if not (job.result or job.gone)], recorded)

    over = [_with_record(job, recorded[job.attempt]) for job in live if job.result or job.gone]
    last_lines = {
        job.attempt: job.condition.last_lines for job in over if job.condition and job.condition.last_lines
    }
    logs.keep_last_lines(tx, last_lines)
    held = [
        _held(job, recorded[job.attempt], tx.now + patience(job, context.periods.report_grace))
        for job in over
        if not (recorded[job.attempt].run_is_final and (job.ended or job.gone))
    ]
    job_results.hold(tx, held)
    # The pods of a Job that has gone may be left.
    attempts.mark_ended(tx, [job.attempt for job in over if job.gone], keep_seconds=0)
    attempts.mark_ended(tx, [job.attempt for job in over if job.ended], context.periods.keep_jobs)
    telemetry.passed(
        tx,
        Step.RUN,
        [recorded[job.attempt].started_at or tx.now for job in over if job.ended and job.started],
    )
    if due := [result.attempt.run_id for result in held if result.due_at <= tx.now]:
        findings.ended = job_results.apply_due(tx, due)
    findings.has_starts, findings.has_ends = bool(started), bool(over or undecided)
    if undecided or unwanted:
        findings.ended.shards_to_clean_up.add(shard)
    return findings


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
    launches.record_jobs(tx, adopted)
    telemetry.launched(tx, shard, {attempt: recorded[attempt].assigned_at for attempt in adopted})
    return findings


def _interpreted(job: JobState, recorded: Recorded, context: Context) -> JobState:
    """With the verdict that follows from its run, where that is not the shard's."""
    if recorded.run_is_final:  # The verdict then says only that the Job is over.
        return structs.replace(job, result=JobResult.UNKNOWN) if job.result is JobResult.INTERRUPTED else job
    if job.is_marked_finished:  # A Job is marked only after its run's end has been committed.
        return structs.replace(job, result=JobResult.REPORT_LOST)
    is_exit_0 = job.result in (JobResult.SUCCEEDED, JobResult.UNKNOWN)
    if is_exit_0 and context.configuration(recorded.configuration_id).spec.requires_result:
        return structs.replace(job, result=JobResult.NO_RESULT)
    return job


def _would_start_again(job: JobState, recorded: Recorded) -> bool:
    """Whether the Job of a finished run has no running container, and is about to start one."""
    is_idle = job.condition is not None or not (job.started or recorded.started_at)
    return recorded.run_is_final and is_idle and not (job.result or job.gone)


def _record_notes(tx: Transaction, jobs: Sequence[JobState], recorded: _Records) -> None:
    changes: dict[tuple[str | None, Reason | None], list[AttemptId]] = defaultdict(list)
    for job in jobs:
        note = (job.condition.text, job.condition.kind) if job.condition else (job.message, None)
        if note != (recorded[job.attempt].note, recorded[job.attempt].reason_code):
            changes[note].append(job.attempt)
    for (text, reason_code), which in changes.items():
        attempts.set_note(tx, which, text, reason_code)
        if text and reason_code:
            with_new_reason = [
                attempt.run_id for attempt in which if recorded[attempt].reason_code != reason_code
            ]
            history.append(tx, with_new_reason, text, unless_finished=True)


def _with_record(job: JobState, recorded: Recorded) -> JobState:
    """Adds what we saw earlier of pods that have since been deleted, as they are at a deadline."""
    condition = job.condition
    if not condition and job.result is JobResult.OUT_OF_TIME and recorded.reason_code:
        condition = Condition(Reason(recorded.reason_code), f"When last seen: {recorded.note}")
    has_started = job.started or recorded.started_at is not None or recorded.has_run_before
    return structs.replace(job, started=has_started, condition=condition)


def _held(job: JobState, recorded: Recorded, due_at: float) -> job_results.Held:
    if recorded.result_due_at is None:
        return job_results.Held(job.attempt, judged(job), due_at)
    # A Job that is deleted after its verdict has not vanished with an unknown outcome.
    return job_results.Held(
        job.attempt, judged(job) if job.result else None, min(due_at, recorded.result_due_at)
    )
