"""What a Job's end means for a run whose algorithm has not reported, and how long to wait for it to."""

from msgspec import structs

from nexus.runs.causes import OUTPUT_HEADING, error_line
from nexus.runs.jobs import SHARD_BLOCKERS, JobState, Setback, Trouble, Verdict
from nexus.runs.outcomes import FATAL_ERROR, LAUNCH_FAILED, LIMIT_EXCEEDED, START_FAILED, Outcome
from nexus.runs.stages import Stage
from nexus.runs.terminal import as_shown

# A pod past its deadline has 30 s to stop, and may report in that time.
STOPPING_SECONDS = 40
# From the end of the algorithm's process to the end of its Job, unless a sidecar keeps that alive.
WINDING_UP_SECONDS = 3

# These say more than the verdict does, so they follow the v1 protocol's text in the cause.
_EXPLANATIONS = {
    Trouble.TRANSIENT_EXIT: "It kept exiting with a transient code.",
    Trouble.OUT_OF_MEMORY: "It ran out of memory.",
    Trouble.EVICTION: "Its pod was evicted.",
    Trouble.NODE_LOST: "Its node stopped answering.",
    Trouble.QUOTA: "It was waiting for quota.",
    Trouble.UNSCHEDULABLE: "It was waiting for a node.",
    Trouble.ADMISSION_DOWN: "It was waiting for an admission webhook.",
    Trouble.BEYOND_QUOTA: "It asks for more than the namespace's whole quota.",
    Trouble.MISSING_CLAIM: "A volume claim is missing.",
    Trouble.INVALID_IMAGE: "The name of its image is not valid.",
    Trouble.IMAGE_PULL: "Its image could not be pulled.",
    Trouble.MISSING_SECRET: "A Secret is missing.",
    Trouble.MISSING_CONFIG_MAP: "A ConfigMap is missing.",
    Trouble.MISSING_SERVICE_ACCOUNT: "Its service account is missing.",
    Trouble.POD_REFUSED: "The cluster refused its pod.",
    Trouble.CONTAINER_REFUSED: "The node refused its container.",
}


def judged(job: JobState) -> Outcome | None:
    """None while the Job may go on."""
    match job.verdict:
        case Verdict.SUCCEEDED:
            return Outcome(Stage.COMPLETED, "The algorithm exited with code 0 and reported no result.")
        case Verdict.FATAL_EXIT:
            summary, cause = "The algorithm exited with a fatal code.", f"{FATAL_ERROR}: {FATAL_ERROR}."
            return _exit(job, summary, cause, Trouble.FATAL_EXIT)
        case Verdict.OUT_OF_RETRIES:
            return _exit(job, "No retries are left.", LIMIT_EXCEEDED, Trouble.RETRIES_USED_UP)
        case Verdict.OUT_OF_TIME:
            summary = "The deadline passed."
            return _failure(job, Stage.DEADLINE_EXCEEDED, summary, LIMIT_EXCEEDED, Trouble.DEADLINE)
        case Verdict.CANNOT_START:
            return _never_started(job) if not job.started else _not_restarted(job)
        case Verdict.NO_RESULT:
            cause = "The algorithm exited with code 0 and reported no result, which its template requires."
            details = (
                "Its log may say why the report failed. "
                "If it is not meant to report, set `dispatch.requireResult: false` in its template."
            )
            return Outcome(Stage.FAILED, cause, cause, details, kind=Trouble.NO_RESULT)
        case Verdict.REPORT_LOST:
            cause = "The algorithm had reported, but the database has been restored to an earlier time."
            return Outcome(Stage.FAILED, cause, cause, "Retry it to run it again.", kind=Trouble.REPORT_LOST)
        case Verdict.UNKNOWN:
            cause = "Its outcome is unknown: its pod could not be read, so it may have been stopped early."
            details = (
                f"Job {job.attempt.job_name} has completed, and the algorithm reported no result. Either its "
                "pod was deleted while Nexus was not watching, or the shard's account may not list pods."
            )
            return Outcome(Stage.FAILED, cause, cause, details, kind=Trouble.POD_DELETED)
        case None if job.gone:
            cause = f"{FATAL_ERROR}: its Job disappeared, and its outcome is unknown."
            details = f"Job {job.attempt.job_name} was deleted or lost before it ended. It was not run again."
            return Outcome(Stage.FAILED, "The Job disappeared.", cause, details, kind=Trouble.JOB_DELETED)
    return None


def patience(job: JobState, report_grace: float) -> float:
    """The seconds for which a verdict is held back, so that a report can still beat it."""
    if job.verdict in (Verdict.CANNOT_START, Verdict.REPORT_LOST):
        return 0
    if job.ended or job.gone:
        return report_grace
    return report_grace + (STOPPING_SECONDS if job.verdict is Verdict.OUT_OF_TIME else WINDING_UP_SECONDS)


def never_supplied(kind: Trouble, details: str) -> Outcome:
    """For a run that was given no Job, since its pod could not have started."""
    why = _EXPLANATIONS[kind]
    return Outcome(
        Stage.SCHEDULING_FAILED, f"It cannot start. {why}", f"{START_FAILED}. {why}", details, kind=kind
    )


def _never_started(job: JobState) -> Outcome:
    has_no_pod = job.setback and job.setback.kind in SHARD_BLOCKERS - {Trouble.MISSING_CLAIM}
    cause = LAUNCH_FAILED if has_no_pod else f"{START_FAILED}."
    return _failure(job, Stage.SCHEDULING_FAILED, "Its container cannot start.", cause, Trouble.POD_REFUSED)


def _not_restarted(job: JobState) -> Outcome:
    summary, cause = "Its container cannot start again.", f"{FATAL_ERROR}: BackOff."
    return _failure(job, Stage.FAILED, summary, cause, Trouble.POD_REFUSED)


def _exit(job: JobState, summary: str, v1_cause: str, kind: Trouble) -> Outcome:
    """Its cause is what ended the container or, failing that, the algorithm's own error."""
    outcome, setback = _failure(job, Stage.FAILED, summary, v1_cause, kind), job.setback
    cause = setback and (_EXPLANATIONS.get(setback.kind) or error_line(setback.last_lines, setback.exit_code))
    if not cause and setback and setback.exit_code:
        cause = f"The algorithm exited with code {setback.exit_code}."
    return structs.replace(outcome, cause=cause or summary, v1_cause=outcome.cause)


def _failure(job: JobState, stage: Stage, summary: str, cause: str, kind: Trouble) -> Outcome:
    setback = job.setback or Setback(kind, "")
    if explanation := _EXPLANATIONS.get(setback.kind) if job.setback else None:
        kind, summary, cause = setback.kind, f"{summary} {explanation}", f"{cause} {explanation}"
    output = as_shown(setback.last_lines).rstrip()
    details = (job.message, setback.text, output and OUTPUT_HEADING + output)
    return Outcome(stage, summary, cause, "\n".join(filter(None, details)) or None, kind=kind)
