"""The ways in which a run ends.

Clients match on the causes, so a cause that the v1 protocol has starts with its text.
"""

from msgspec import Struct

from nexus.redaction import without_our_tokens
from nexus.runs.jobs import Reason
from nexus.runs.records import SWEEP_PREFIX, Run
from nexus.runs.stages import Stage

_NOT_LAUNCHED = "Algorithm submission was buffered, but failed to launch on the target cluster"
LAUNCH_FAILED = (
    f"{_NOT_LAUNCHED}: "
    "Unable to launch a container for the algorithm - please review configuration and try again."
)
START_FAILED = f"{_NOT_LAUNCHED}: Failed"
FATAL_ERROR = "Algorithm encountered a fatal error during execution"
LIMIT_EXCEEDED = "Algorithm exceeded its max allowed run time limit or retry attempt count."

MAX_REPORTED_TEXT = 65_536


class Outcome(Struct, frozen=True):
    stage: Stage
    summary: str  # The summary goes into the history.
    cause: str | None = None
    details: str | None = None
    result_uri: str | None = None
    kind: Reason | None = None  # The kind is None for an end that the algorithm or a caller chose.
    v1_cause: str | None = None  # The v1 protocol shows this, if it differs from the cause.


RESULT_STORED = Outcome(Stage.COMPLETED, "The algorithm returned its result.")
UNREADABLE_JOB_RESULT = Outcome(
    Stage.FAILED,
    "Its Job has ended, but the stored record of how cannot be read.",
    "Its outcome is unknown: the stored record of its Job's end cannot be read.",
    kind=Reason.INTERNAL_ERROR,
)


def as_v1(run: Run) -> tuple[Stage, str]:
    """Return the stage and the cause for the v1 protocol.

    Upstream calls a run that has used up its retries DEADLINE_EXCEEDED.
    """
    cause = run.v1_cause or run.failure_cause or ""
    is_out_of_retries = run.v1_cause is not None and cause.startswith(LIMIT_EXCEEDED)
    return Stage.DEADLINE_EXCEEDED if is_out_of_retries else run.stage, cause


def reported(result_uri: str, error_cause: str, error_details: str, operator: str | None = None) -> Outcome:
    who = operator or "The algorithm"
    if error_cause:
        # Long text is cut and not refused, because the v1 client hides a refusal and the real error would be
        # lost.
        cause, details = error_cause[:MAX_REPORTED_TEXT], error_details[-MAX_REPORTED_TEXT:]
        return Outcome(Stage.FAILED, f"{who} reported an error.", cause, details or None)
    return Outcome(
        Stage.COMPLETED, f"{who} reported success.", result_uri=without_our_tokens(result_uri) or None
    )


def cancelled(initiator: str, reason: str, caller: str | None = None) -> Outcome:
    """Return the outcome of a cancel.

    The initiator is whatever the request says, so the history names the authenticated caller.
    """
    cause = f"Cancelled by '{initiator}'"
    claim = "" if initiator in ("", caller) else f", in the name of '{initiator}'"
    summary = f"Cancelled by {caller}{claim}." if caller else f"{cause}."
    return Outcome(Stage.CANCELLED, summary, cause, f"Run cancelled, reason: '{reason}'")


def cancelled_with(ancestor_id: str, ancestor_stage: Stage) -> Outcome:
    return cancelled(f"run {ancestor_id}", f"its ancestor {ancestor_id} ended {ancestor_stage}")


def refused(shard: str, message: str, *, has_run: bool = False) -> Outcome:
    stage = Stage.FAILED if has_run else Stage.SCHEDULING_FAILED
    return Outcome(stage, f"Shard {shard} refused the Job.", LAUNCH_FAILED, message, kind=Reason.JOB_REFUSED)


def waited_too_long(seconds: int | None, reason: str | None) -> Outcome:
    summary = f"It did not start within its template's maxWaitSeconds of {seconds}."
    return Outcome(
        Stage.SCHEDULING_FAILED, summary, f"{START_FAILED}. {summary}", reason, kind=Reason.MAX_WAIT
    )


def dependency_failed(upstream_id: str, upstream: Run | None) -> Outcome:
    if upstream_id.startswith(SWEEP_PREFIX):
        summary = (
            f"It was to start after sweep {upstream_id.removeprefix(SWEEP_PREFIX)}, of which some rows "
            "did not succeed. Retry the sweep, and then this run."
        )
        return Outcome(Stage.SCHEDULING_FAILED, summary, summary, kind=Reason.DEPENDENCY)
    if upstream is None:
        fate = "is no longer stored"
    else:
        fate = "was a dry run" if upstream.dry_run else f"ended {upstream.stage}"
    return _after(upstream_id, fate)


def dependency_failed_too(upstream_id: str) -> Outcome:
    return _after(upstream_id, f"ended {Stage.SCHEDULING_FAILED}")


def _after(upstream_id: str, fate: str) -> Outcome:
    summary = f"It was to start after run {upstream_id}, which {fate}."
    # The other run's cause is left out, because this run's readers may have no right to it.
    return Outcome(Stage.SCHEDULING_FAILED, summary, summary, kind=Reason.DEPENDENCY)
