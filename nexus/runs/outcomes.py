"""How a run ends. Clients match on the causes, so each starts with the v1 protocol's text."""

from msgspec import Struct

from nexus.runs.jobs import JobState, Verdict
from nexus.runs.stages import Stage

LAUNCH_FAILED = (
    "Algorithm submission was buffered, but failed to launch on the target cluster: "
    "Unable to launch a container for the algorithm - please review configuration and try again."
)
FATAL_ERROR = "Algorithm encountered a fatal error during execution"
LIMIT_EXCEEDED = "Algorithm exceeded its max allowed run time limit or retry attempt count."

MAX_REPORTED_TEXT = 65_536


class Outcome(Struct, frozen=True):
    stage: Stage
    summary: str  # For the history.
    cause: str | None = None
    details: str | None = None
    result_uri: str | None = None


RESULT_STORED = Outcome(Stage.COMPLETED, "The algorithm returned its result.")


def reported(result_uri: str, error_cause: str, error_details: str) -> Outcome:
    if error_cause:
        # Cut rather than refused: the v1 client hides a refusal, and the real error would be lost.
        cause, details = error_cause[:MAX_REPORTED_TEXT], error_details[-MAX_REPORTED_TEXT:]
        return Outcome(Stage.FAILED, "The algorithm reported an error.", cause, details or None)
    return Outcome(Stage.COMPLETED, "The algorithm reported success.", result_uri=result_uri or None)


def cancelled(initiator: str, reason: str) -> Outcome:
    cause = f"Cancelled by '{initiator}'"
    return Outcome(Stage.CANCELLED, f"{cause}.", cause, f"Run cancelled, reason: '{reason}'")


def cancelled_with(ancestor_id: str, ancestor_stage: Stage) -> Outcome:
    return cancelled(f"run {ancestor_id}", f"its ancestor {ancestor_id} ended {ancestor_stage}")


def refused(shard: str, message: str) -> Outcome:
    return Outcome(Stage.SCHEDULING_FAILED, f"Shard {shard} refused the Job.", LAUNCH_FAILED, message)


def judged(job: JobState) -> Outcome | None:
    """What a Job's state means for a run whose algorithm has not reported. None while it may go on."""
    match job.verdict:
        case Verdict.SUCCEEDED:
            return Outcome(Stage.COMPLETED, "The algorithm exited with code 0 and reported no result.")
        case Verdict.FATAL_EXIT:
            cause = f"{FATAL_ERROR}: {FATAL_ERROR}."
            return Outcome(Stage.FAILED, "The algorithm exited with a fatal code.", cause, job.message)
        case Verdict.OUT_OF_RETRIES:
            return Outcome(Stage.DEADLINE_EXCEEDED, "No retries are left.", LIMIT_EXCEEDED, job.message)
        case Verdict.OUT_OF_TIME:
            return Outcome(Stage.DEADLINE_EXCEEDED, "The deadline passed.", LIMIT_EXCEEDED, job.message)
        case None if job.gone:
            cause = f"{FATAL_ERROR}: its Job disappeared, and its outcome is unknown."
            details = f"Job {job.attempt.job_name} was deleted or lost before it ended. It was not run again."
            return Outcome(Stage.FAILED, "The Job disappeared.", cause, details)
    return None
