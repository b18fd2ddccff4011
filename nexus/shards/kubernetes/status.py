"""Derives a Job's state from its status, its pods and their events."""

from collections.abc import Callable, Collection, Iterable

from msgspec import Struct, structs

from nexus.kube.cluster import Object
from nexus.runs.accounting.usage import Span
from nexus.runs.jobs import Condition, JobResult, JobState, Reason
from nexus.shards.kubernetes.pods import PodState, WarningEvent
from nexus.templates.labels import ASSIGNED_AT, FINISHED, attempt_of

_FAILURES = {"DeadlineExceeded": JobResult.OUT_OF_TIME, "BackoffLimitExceeded": JobResult.OUT_OF_RETRIES}


class JobRecord(Struct, frozen=True):
    state: JobState  # This is the state as far as the Job object itself tells.
    transient_codes: tuple[int, ...]
    has_active_pod: bool
    is_being_deleted: bool


def read_job(job: Object, installation: str, namespace: str | None = None) -> JobRecord | None:
    labels = job["metadata"].get("labels") or {}
    attempt = attempt_of(labels, installation)
    if attempt is None:
        return None
    spec, status = job["spec"], job.get("status") or {}
    conditions = {
        entry["type"]: entry for entry in status.get("conditions") or () if entry["status"] == "True"
    }
    result, message = None, None
    # The second condition of each pair is set as soon as the result is decided, and the first once the pods
    # have stopped.
    if "Complete" in conditions or "SuccessCriteriaMet" in conditions:
        result = JobResult.SUCCEEDED
    elif failure := conditions.get("Failed") or conditions.get("FailureTarget"):
        result = _FAILURES.get(failure.get("reason"), JobResult.FATAL_EXIT)
        limit = {
            JobResult.OUT_OF_TIME: f" (deadlineSeconds is {spec.get('activeDeadlineSeconds')})",
            JobResult.OUT_OF_RETRIES: f" (maximumRetries is {spec.get('backoffLimit')})",
        }.get(result, "")
        message = f"{failure.get('message') or failure.get('reason')}{limit}."
    state = JobState(
        attempt,
        job["metadata"]["uid"],
        started=bool(status.get("ready") or status.get("succeeded")),
        result=result,
        ended=has_ended(job),
        message=message,
        failures=status.get("failed") or 0,
        is_marked_finished=FINISHED in labels,
        assigned_at=labels.get(ASSIGNED_AT),
        namespace=namespace,
    )
    transient_codes = (
        code
        for rule in spec.get("podFailurePolicy", {}).get("rules", ())
        if rule["action"] == "Ignore"
        for code in (rule.get("onExitCodes") or {}).get("values", ())
    )
    is_being_deleted = "deletionTimestamp" in job["metadata"]
    return JobRecord(state, tuple(transient_codes), bool(status.get("active")), is_being_deleted)


def has_ended(job: Object) -> bool:
    conditions = (job.get("status") or {}).get("conditions") or ()
    return any(entry["type"] in ("Complete", "Failed") and entry["status"] == "True" for entry in conditions)


def newest_of(pods: Iterable[PodState]) -> PodState | None:
    """Return the newest pod.

    Creation times are in whole seconds, and a replacement can follow a deleted pod within one.
    """
    return max(pods, key=lambda pod: (pod.created, not pod.is_deleted, pod.exit_code is None), default=None)


def state_of(
    job: JobRecord, pods: Collection[PodState], warnings_about: Callable[[str], Iterable[WarningEvent]]
) -> JobState:
    pod = newest_of(pods)
    if pod:
        spans = tuple(
            Span(each.uid[:8], each.accepted_at, each.released_at) for each in pods if each.accepted_at
        )
        job = structs.replace(
            job, state=structs.replace(job.state, image_digest=pod.image_digest, spans=spans)
        )
    state = job.state
    succeeded = [each for each in pods if each.exit_code == 0 and each.exited_by_itself]
    if state.result is JobResult.SUCCEEDED:
        return state if succeeded else _doubtful_success(job, pod)
    started = state.started or any(each.started for each in pods)
    # A sidecar that lives on would keep the Job from completing, and one that fails would have it retried.
    if any(each.has_live_sidecar or each.has_failed for each in succeeded):
        return structs.replace(state, started=True, result=JobResult.SUCCEEDED, message=None)
    condition = _condition_of(pod, job, warnings_about) if pod else None
    refusal = max(warnings_about(state.uid), key=lambda warning: warning.at, default=None)
    needs_a_pod = not job.has_active_pod and (pod is None or pod.is_deleted or pod.exit_code is not None)
    if refusal and needs_a_pod and (pod is None or refusal.at > pod.created):
        condition = refusal.condition if state.result in (None, JobResult.OUT_OF_TIME) else condition
    message = state.message or (_activity_of(pod, warnings_about) if pod and not condition else None)
    return structs.replace(state, started=started, message=message, condition=condition)


def _activity_of(pod: PodState, warnings_about: Callable[[str], Iterable[WarningEvent]]) -> str | None:
    """A volume may be slow to mount, so a warning that we do not know is shown but fails nothing."""
    mounts = warnings_about(pod.uid) if pod.awaits_volumes else ()
    latest = max(mounts, key=lambda warning: warning.at, default=None)
    return latest.words if latest else pod.activity


def _doubtful_success(job: JobRecord, pod: PodState | None) -> JobState:
    """Judge a success that may be false.

    Kubernetes completes a Job on exit code 0, even if that was the answer to an eviction's SIGTERM.
    """
    if job.is_being_deleted or job.state.gone:
        return structs.replace(job.state, result=None, ended=False)
    is_interrupted = pod is not None and pod.exit_code == 0 and not pod.has_failed
    return structs.replace(job.state, result=JobResult.INTERRUPTED if is_interrupted else JobResult.UNKNOWN)


def _condition_of(
    pod: PodState, job: JobRecord, warnings_about: Callable[[str], Iterable[WarningEvent]]
) -> Condition | None:
    if pod.condition is None:
        mounts = warnings_about(pod.uid) if pod.awaits_volumes else ()
        return next((warning.condition for warning in mounts if warning.condition), None)
    is_transient = pod.exit_code in job.transient_codes and pod.exited_by_itself
    if pod.condition.kind is Reason.EXIT and is_transient and job.state.result is not JobResult.FATAL_EXIT:
        return structs.replace(pod.condition, kind=Reason.TRANSIENT_EXIT)
    return pod.condition
