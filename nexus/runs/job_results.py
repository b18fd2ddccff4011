"""Decides what a Job's end means if the algorithm has not reported, and how long to wait for a report."""

from msgspec import structs

from nexus.runs.jobs import SHARD_BLOCKERS, Condition, JobResult, JobState, Reason
from nexus.runs.outcomes import FATAL_ERROR, LAUNCH_FAILED, LIMIT_EXCEEDED, START_FAILED, Outcome
from nexus.runs.stages import Stage
from nexus.runs.text.causes import OUTPUT_HEADING, error_line
from nexus.runs.text.terminal import as_shown

# A pod past its deadline has 30 s to stop, and may report in that time.
STOPPING_SECONDS = 40
# A Job ends within this time after the algorithm's process, unless a sidecar keeps the Job alive.
WINDING_UP_SECONDS = 3

# These say more than the Job's result does, so they follow the v1 protocol's text in the cause.
_EXPLANATIONS = {
    Reason.TRANSIENT_EXIT: "It kept exiting with a transient code.",
    Reason.OUT_OF_MEMORY: "It ran out of memory.",
    Reason.EVICTION: "Its pod was evicted.",
    Reason.NODE_LOST: "Its node stopped answering.",
    Reason.QUOTA: "It was waiting for quota.",
    Reason.UNSCHEDULABLE: "It was waiting for a node.",
    Reason.ADMISSION_DOWN: "It was waiting for an admission webhook.",
    Reason.BEYOND_QUOTA: "It asks for more than the namespace's whole quota.",
    Reason.MISSING_CLAIM: "A volume claim is missing.",
    Reason.INVALID_IMAGE: "The name of its image is not valid.",
    Reason.IMAGE_PULL: "Its image could not be pulled.",
    Reason.MISSING_SECRET: "A Secret is missing.",
    Reason.MISSING_CONFIG_MAP: "A ConfigMap is missing.",
    Reason.MISSING_SERVICE_ACCOUNT: "Its service account is missing.",
    Reason.POD_REFUSED: "The cluster refused its pod.",
    Reason.CONTAINER_REFUSED: "The node refused its container.",
}


def judged(job: JobState) -> Outcome | None:
    """Return the outcome that the Job's result implies, or None while the Job may go on."""
    match job.result:
        case JobResult.SUCCEEDED:
            return Outcome(Stage.COMPLETED, "The algorithm exited with code 0 and reported no result.")
        case JobResult.FATAL_EXIT:
            summary, cause = "The algorithm exited with a fatal code.", f"{FATAL_ERROR}: {FATAL_ERROR}."
            return _exit(job, summary, cause, Reason.FATAL_EXIT)
        case JobResult.OUT_OF_RETRIES:
            return _exit(job, "No retries are left.", LIMIT_EXCEEDED, Reason.RETRIES_USED_UP)
        case JobResult.OUT_OF_TIME:
            summary = "The deadline passed."
            return _failure(job, Stage.DEADLINE_EXCEEDED, summary, LIMIT_EXCEEDED, Reason.DEADLINE)
        case JobResult.CANNOT_START:
            return _never_started(job) if not job.started else _not_restarted(job)
        case JobResult.NO_RESULT:
            cause = "The algorithm exited with code 0 and reported no result, which its template requires."
            details = (
                "Its log may say why the report failed. "
                "If it is not meant to report, set `dispatch.requireResult: false` in its template."
            )
            return Outcome(Stage.FAILED, cause, cause, details, kind=Reason.NO_RESULT)
        case JobResult.REPORT_LOST:
            cause = "The algorithm had reported, but the database has been restored to an earlier time."
            return Outcome(Stage.FAILED, cause, cause, "Retry it to run it again.", kind=Reason.REPORT_LOST)
        case JobResult.UNKNOWN:
            cause = "Its outcome is unknown: its pod could not be read, so it may have been stopped early."
            details = (
                f"Job {job.attempt.job_name} has completed, and the algorithm reported no result. Either its "
                "pod was deleted while Nexus was not watching, or the shard's account may not list pods."
            )
            return Outcome(Stage.FAILED, cause, cause, details, kind=Reason.POD_DELETED)
        case None if job.gone:
            cause = f"{FATAL_ERROR}: its Job disappeared, and its outcome is unknown."
            details = f"Job {job.attempt.job_name} was deleted or lost before it ended. It was not run again."
            return Outcome(Stage.FAILED, "The Job disappeared.", cause, details, kind=Reason.JOB_DELETED)
    return None


def patience(job: JobState, report_grace: float) -> float:
    """Return the seconds for which a Job's result is held back, so that a late report can override it."""
    if job.result in (JobResult.CANNOT_START, JobResult.REPORT_LOST):
        return 0
    if job.ended or job.gone:
        return report_grace
    return report_grace + (STOPPING_SECONDS if job.result is JobResult.OUT_OF_TIME else WINDING_UP_SECONDS)


def dependency_missing(kind: Reason, details: str) -> Outcome:
    """Return the outcome of a run that was given no Job, since its pod could not have started."""
    why = _EXPLANATIONS[kind]
    return Outcome(
        Stage.SCHEDULING_FAILED, f"It cannot start. {why}", f"{START_FAILED}. {why}", details, kind=kind
    )


def _never_started(job: JobState) -> Outcome:
    has_no_pod = job.condition and job.condition.kind in SHARD_BLOCKERS - {Reason.MISSING_CLAIM}
    cause = LAUNCH_FAILED if has_no_pod else f"{START_FAILED}."
    return _failure(job, Stage.SCHEDULING_FAILED, "Its container cannot start.", cause, Reason.POD_REFUSED)


def _not_restarted(job: JobState) -> Outcome:
    summary, cause = "Its container cannot start again.", f"{FATAL_ERROR}: BackOff."
    return _failure(job, Stage.FAILED, summary, cause, Reason.POD_REFUSED)


def _exit(job: JobState, summary: str, v1_cause: str, kind: Reason) -> Outcome:
    """Return the outcome of a failed exit.

    Its cause is what ended the container or, failing that, the algorithm's own error.
    """
    outcome, condition = _failure(job, Stage.FAILED, summary, v1_cause, kind), job.condition
    cause = condition and (
        _EXPLANATIONS.get(condition.kind) or error_line(condition.last_lines, condition.exit_code)
    )
    if not cause and condition and condition.exit_code:
        cause = f"The algorithm exited with code {condition.exit_code}."
    if cause and condition and condition.rank is not None:
        cause = f"Rank {condition.rank}: {cause}"
    return structs.replace(outcome, cause=cause or summary, v1_cause=outcome.cause)


def _failure(job: JobState, stage: Stage, summary: str, cause: str, kind: Reason) -> Outcome:
    condition = job.condition or Condition(kind, "")
    if explanation := _EXPLANATIONS.get(condition.kind) if job.condition else None:
        kind, summary, cause = condition.kind, f"{summary} {explanation}", f"{cause} {explanation}"
    output = as_shown(condition.last_lines).rstrip()
    details = (job.message, condition.text, output and OUTPUT_HEADING + output)
    return Outcome(stage, summary, cause, "\n".join(filter(None, details)) or None, kind=kind)
