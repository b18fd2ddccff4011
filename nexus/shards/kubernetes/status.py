"""Derives a Job's state from its status, its pods and their events."""

import math
from collections.abc import Callable, Collection, Iterable

from msgspec import Struct, structs

from nexus.kube.cluster import Object
from nexus.runs.accounting.usage import Span
from nexus.runs.jobs import Condition, JobResult, JobState, Reason
from nexus.shards.kubernetes.events import WarningEvent
from nexus.shards.kubernetes.pods import PodState
from nexus.templates.jobs.labels import ASSIGNED_AT, FINISHED, GANG, INTERRUPTED, attempt_of

WarningsAbout = Callable[[str], Iterable[WarningEvent]]  # This takes the UID of a Job or a pod.

_FAILURES = {"DeadlineExceeded": JobResult.OUT_OF_TIME, "BackoffLimitExceeded": JobResult.OUT_OF_RETRIES}


class JobRecord(Struct, frozen=True):
    state: JobState  # This is the state as far as the Job object itself tells.
    transient_codes: tuple[int, ...]
    has_active_pod: bool
    is_being_deleted: bool
    replicas: int | None = None
    is_interrupted: bool = False
    is_at_rest: bool = False  # Its controller has suspended or ended it, and creates no more pods.
    terminating_pods: int = 0


def read_job(job: Object, installation: str, namespace: str | None = None) -> JobRecord | None:
    labels = job["metadata"].get("labels") or {}
    attempt = attempt_of(labels, installation)
    if attempt is None:
        return None
    spec, status = job["spec"], job.get("status") or {}
    conditions = {
        entry["type"]: entry for entry in status.get("conditions") or () if entry["status"] == "True"
    }
    result, message, replicas = None, None, spec.get("completions") if GANG in labels else None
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
        # A gang's Job has no retries of its own, so its message would only mislead.
        message = None if replicas and result is not JobResult.OUT_OF_TIME else message
    state = JobState(
        attempt,
        job["metadata"]["uid"],
        started=(status.get("ready") or 0) + (status.get("succeeded") or 0) >= (replicas or 1),
        result=result,
        ended=has_ended(job),
        message=message,
        failures=min(status.get("failed") or 0, 1) if replicas else status.get("failed") or 0,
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
    has_active_pod = bool(status.get("active"))
    is_at_rest = (state.ended or "Suspended" in conditions) and not has_active_pod
    return JobRecord(
        state,
        tuple(transient_codes),
        has_active_pod,
        is_being_deleted,
        replicas,
        INTERRUPTED in labels,
        is_at_rest,
        status.get("terminating") or 0,
    )


def has_ended(job: Object) -> bool:
    conditions = (job.get("status") or {}).get("conditions") or ()
    return any(entry["type"] in ("Complete", "Failed") and entry["status"] == "True" for entry in conditions)


def newest_of(pods: Iterable[PodState]) -> PodState | None:
    """Return the newest pod.

    Creation times are in whole seconds, and a replacement can follow a deleted pod within one.
    """
    return max(pods, key=lambda pod: (pod.created, not pod.is_deleted, pod.exit_code is None), default=None)


def state_of(job: JobRecord, pods: Collection[PodState], warnings_about: WarningsAbout) -> JobState:
    state = (_state_of_gang if job.replicas else _state_of_one)(job, pods, warnings_about)
    return _after_interruption(job, state, pods) if job.is_interrupted else state


def has_lost_member(pods: Collection[PodState]) -> bool:
    """Return whether a gang's member answered SIGTERM with code 0, which Kubernetes takes for success."""
    return any(pod.rank is not None and pod.exit_code == 0 and not pod.exited_by_itself for pod in pods)


def _after_interruption(job: JobRecord, state: JobState, pods: Collection[PodState]) -> JobState:
    """Any exit from now on may be the answer to our signal, and so is no failure."""
    is_lost = state.condition is not None and state.condition.kind is Reason.NODE_LOST
    has_stopped = _has_stopped(job, pods)
    has_succeeded = len({pod.rank for pod in _succeeded(pods)}) >= (job.replicas or 1)
    result = JobResult.SUCCEEDED if has_succeeded else JobResult.INTERRUPTED if has_stopped else None
    return structs.replace(
        state, result=result, ended=has_stopped, message=None, condition=state.condition if is_lost else None
    )


def _has_stopped(job: JobRecord, pods: Collection[PodState]) -> bool:
    """Return whether no process of the Job can still run.

    The controller counts a pod as terminating for a second after its end, so the pods themselves decide.
    Their watch may lag. So each pod that the controller counts must have been seen to be deleted, and
    `NamespaceJobs` lists the pods afresh before it believes that a Job was interrupted.
    """
    are_all_seen = sum(pod.is_deleted for pod in pods) >= job.terminating_pods
    return job.is_at_rest and are_all_seen and not any(pod.is_live for pod in pods)


def _latest(warnings: Iterable[WarningEvent]) -> WarningEvent | None:
    return max(warnings, key=lambda warning: warning.at, default=None)


def _succeeded(pods: Collection[PodState]) -> list[PodState]:
    return [each for each in pods if each.exit_code == 0 and each.exited_by_itself]


def _state_of_gang(job: JobRecord, pods: Collection[PodState], warnings_about: WarningsAbout) -> JobState:
    replicas, state = job.replicas or 1, job.state
    if accepted := [each for each in pods if each.accepted_at]:
        ends = [each.released_at or 0 for each in accepted]
        span = Span("gang", min(each.accepted_at or 0 for each in accepted), max(ends) if all(ends) else None)
        state = structs.replace(state, spans=(span,), image_digest=accepted[0].image_digest)
    state = structs.replace(state, started=state.started or sum(each.started for each in pods) >= replicas)
    if len(_succeeded(pods)) >= replicas:  # A sidecar that lives on would keep the Job from completing.
        return structs.replace(state, started=True, result=JobResult.SUCCEEDED, message=None)
    if state.result is JobResult.SUCCEEDED:
        stopped = (each for each in pods if not each.exited_by_itself)
        return _doubtful_success(structs.replace(job, state=state), next(stopped, None))
    troubled = [
        (pod, structs.replace(condition, text=f"Rank {pod.rank}: {condition.text}", rank=pod.rank))
        for pod in pods
        if (condition := _condition_of(pod, job, warnings_about))
    ]
    _, condition = min(troubled, key=lambda pair: _order_of_blame(*pair), default=(None, None))
    if not condition and len(pods) < replicas and not state.result:
        refusal = _latest(warnings_about(state.uid))
        condition = refusal.condition if refusal else None
    # The other members get their grace before the gang is started again.
    is_failing = state.result in (JobResult.FATAL_EXIT, JobResult.OUT_OF_RETRIES)
    if is_failing and not state.gone and not _has_stopped(job, pods):
        state = structs.replace(state, result=None, ended=False)
    return structs.replace(
        state,
        condition=condition,
        started=state.started or (is_failing and any(each.started for each in pods)),
    )


def _order_of_blame(pod: PodState, condition: Condition) -> tuple[bool, bool, bool, float, bool, int]:
    """One member's end brings down the others, and Kubernetes gives their times only in whole seconds."""
    return (
        not (condition.kind is Reason.NODE_LOST and pod.is_live),
        condition.kind is not Reason.EVICTION,
        pod.is_deleted and not pod.exited_by_itself,
        pod.ended_at or math.inf,
        # A member that loses its peer usually raises an exception, which gives exit code 1.
        condition.exit_code == 1,
        pod.rank or 0,
    )


def _state_of_one(job: JobRecord, pods: Collection[PodState], warnings_about: WarningsAbout) -> JobState:
    pod = newest_of(pods)
    if pod:
        spans = tuple(
            Span(each.uid[:8], each.accepted_at, each.released_at) for each in pods if each.accepted_at
        )
        job = structs.replace(
            job, state=structs.replace(job.state, image_digest=pod.image_digest, spans=spans)
        )
    state = job.state
    succeeded = _succeeded(pods)
    if state.result is JobResult.SUCCEEDED:
        return state if succeeded else _doubtful_success(job, pod)
    started = state.started or any(each.started for each in pods)
    # A sidecar that lives on would keep the Job from completing, and one that fails would have it retried.
    if any(each.has_live_sidecar or each.has_failed for each in succeeded):
        return structs.replace(state, started=True, result=JobResult.SUCCEEDED, message=None)
    condition = _condition_of(pod, job, warnings_about) if pod else None
    refusal = _latest(warnings_about(state.uid))
    needs_a_pod = not job.has_active_pod and (pod is None or pod.is_deleted or pod.exit_code is not None)
    if refusal and needs_a_pod and (pod is None or refusal.at > pod.created):
        condition = refusal.condition if state.result in (None, JobResult.OUT_OF_TIME) else condition
    message = state.message or (_activity_of(pod, warnings_about) if pod and not condition else None)
    return structs.replace(state, started=started, message=message, condition=condition)


def _activity_of(pod: PodState, warnings_about: WarningsAbout) -> str | None:
    """A volume may be slow to mount, so a warning that we do not know is shown but fails nothing."""
    latest = _latest(warnings_about(pod.uid)) if pod.awaits_volumes else None
    return latest.words if latest else pod.activity


def _doubtful_success(job: JobRecord, pod: PodState | None) -> JobState:
    """Judge a success that may be false.

    Kubernetes completes a Job on exit code 0, even if that was the answer to an eviction's SIGTERM.
    """
    if job.is_being_deleted or job.state.gone:
        return structs.replace(job.state, result=None, ended=False)
    is_interrupted = pod is not None and pod.exit_code == 0 and not pod.has_failed
    return structs.replace(job.state, result=JobResult.INTERRUPTED if is_interrupted else JobResult.UNKNOWN)


def _condition_of(pod: PodState, job: JobRecord, warnings_about: WarningsAbout) -> Condition | None:
    if pod.condition is None:
        mounts = warnings_about(pod.uid) if pod.awaits_volumes else ()
        return next((warning.condition for warning in mounts if warning.condition), None)
    is_transient = pod.exit_code in job.transient_codes and pod.exited_by_itself
    if pod.condition.kind is Reason.EXIT and is_transient and job.state.result is not JobResult.FATAL_EXIT:
        return structs.replace(pod.condition, kind=Reason.TRANSIENT_EXIT)
    return pod.condition
