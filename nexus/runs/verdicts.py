"""What a Job's end means for a run whose algorithm has not reported, and how long to wait for it to."""

from nexus.runs.jobs import JobState, Setback, Trouble, Verdict
from nexus.runs.outcomes import FATAL_ERROR, LAUNCH_FAILED, LIMIT_EXCEEDED, START_FAILED, Outcome
from nexus.runs.stages import Stage

# A pod past its deadline has 30 s to stop, and may report in that time.
STOPPING_SECONDS = 40
# From the end of the algorithm's process to the end of its Job, unless a sidecar keeps that alive.
WINDING_UP_SECONDS = 3

# These say more than the verdict does, so they follow the v1 protocol's text in the cause.
_EXPLANATIONS = {
    Trouble.TRANSIENT_EXIT: "It kept exiting with a transient code.",
    Trouble.OUT_OF_MEMORY: "It ran out of memory.",
    Trouble.EVICTION: "Its pod was evicted.",
    Trouble.QUOTA: "It was waiting for quota.",
    Trouble.UNSCHEDULABLE: "It was waiting for a node.",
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
            return _failure(job, Stage.FAILED, summary, cause, Trouble.FATAL_EXIT)
        case Verdict.OUT_OF_RETRIES:
            summary = "No retries are left."
            return _failure(job, Stage.DEADLINE_EXCEEDED, summary, LIMIT_EXCEEDED, Trouble.RETRIES_USED_UP)
        case Verdict.OUT_OF_TIME:
            summary = "The deadline passed."
            return _failure(job, Stage.DEADLINE_EXCEEDED, summary, LIMIT_EXCEEDED, Trouble.DEADLINE)
        case Verdict.CANNOT_START:
            return _never_started(job) if not job.started else _not_restarted(job)
        case None if job.gone:
            cause = f"{FATAL_ERROR}: its Job disappeared, and its outcome is unknown."
            details = f"Job {job.attempt.job_name} was deleted or lost before it ended. It was not run again."
            return Outcome(Stage.FAILED, "The Job disappeared.", cause, details, kind=Trouble.JOB_DELETED)
    return None


def patience(job: JobState, report_grace: float) -> float:
    """The seconds for which a verdict is held back, so that a report can still beat it."""
    if job.verdict is Verdict.CANNOT_START:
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
    has_no_pod = job.setback and job.setback.kind in (Trouble.MISSING_SERVICE_ACCOUNT, Trouble.POD_REFUSED)
    cause = LAUNCH_FAILED if has_no_pod else f"{START_FAILED}."
    return _failure(job, Stage.SCHEDULING_FAILED, "Its container cannot start.", cause, Trouble.POD_REFUSED)


def _not_restarted(job: JobState) -> Outcome:
    summary, cause = "Its container cannot start again.", f"{FATAL_ERROR}: BackOff."
    return _failure(job, Stage.FAILED, summary, cause, Trouble.POD_REFUSED)


def _failure(job: JobState, stage: Stage, summary: str, cause: str, kind: Trouble) -> Outcome:
    setback = job.setback or Setback(kind, "")
    if explanation := _EXPLANATIONS.get(setback.kind) if job.setback else None:
        kind, summary, cause = setback.kind, f"{summary} {explanation}", f"{cause} {explanation}"
    output = setback.last_lines.rstrip()
    details = (job.message, setback.text, output and f"Its output ended:\n{output}")
    return Outcome(stage, summary, cause, "\n".join(filter(None, details)) or None, kind=kind)
