"""What the status of a Job and of its pods comes to."""

from collections.abc import Collection

from msgspec import Struct, structs

from nexus.kube.cluster import Object
from nexus.runs.jobs import JobState, Verdict
from nexus.templates.labels import attempt_of

JOB_UID_LABEL = "batch.kubernetes.io/controller-uid"

_FAILURES = {"DeadlineExceeded": Verdict.OUT_OF_TIME, "BackoffLimitExceeded": Verdict.OUT_OF_RETRIES}


class PodState(Struct, frozen=True):
    """Of a pod, or of one that the Job controller was not allowed to create."""

    name: str
    job_uid: str
    created: str
    started: bool
    remark: str | None
    exists: bool = True


def read_job(job: Object, installation: str) -> JobState | None:
    attempt = attempt_of(job["metadata"].get("labels") or {}, installation)
    if attempt is None:
        return None
    status = job.get("status") or {}
    conditions = {
        entry["type"]: entry for entry in status.get("conditions") or () if entry["status"] == "True"
    }
    verdict, message = None, None
    # The second of each pair is set as soon as the matter is decided, the first once the pods have stopped.
    if "Complete" in conditions or "SuccessCriteriaMet" in conditions:
        verdict = Verdict.SUCCEEDED
    elif failure := conditions.get("Failed") or conditions.get("FailureTarget"):
        verdict, message = _FAILURES.get(failure.get("reason"), Verdict.FATAL_EXIT), failure.get("message")
    return JobState(
        attempt,
        job["metadata"]["uid"],
        started=bool(status.get("ready") or status.get("succeeded")),
        verdict=verdict,
        ended="Complete" in conditions or "Failed" in conditions,
        message=message,
    )


def read_pod(pod: Object) -> PodState:
    metadata, status = pod["metadata"], pod.get("status") or {}
    states = [container.get("state") or {} for container in status.get("containerStatuses") or ()]
    remarks = [
        *(
            _words(condition)
            for condition in status.get("conditions") or ()
            if condition["type"] == "PodScheduled" and condition["status"] == "False"
        ),
        *(_words(state["waiting"]) for state in states if "waiting" in state),
        *(
            f"The container exited with code {ended['exitCode']} ({_words(ended)})."
            for state in states
            if (ended := state.get("terminated")) and ended["exitCode"]
        ),
    ]
    return PodState(
        metadata["name"],
        (metadata.get("labels") or {}).get(JOB_UID_LABEL, ""),
        metadata.get("creationTimestamp", ""),
        started=status.get("phase") in ("Running", "Succeeded") or any(map(_has_run, states)),
        remark=remarks[0] if remarks else None,
    )


def read_failed_create(event: Object) -> PodState:
    job_uid, at = event["involvedObject"].get("uid", ""), event.get("lastTimestamp") or ""
    return PodState(event["metadata"]["name"], job_uid, at, started=False, remark=_words(event), exists=False)


def with_pods(job: JobState, pods: Collection[PodState]) -> JobState:
    if not pods:
        return job
    newest = max(pods, key=lambda pod: (pod.created, pod.exists))
    return structs.replace(
        job,
        started=job.started or any(pod.started for pod in pods),
        message="\n".join(filter(None, (job.message, newest.remark))) or None,
    )


def _has_run(state: Object) -> bool:
    # A pod deleted before it could start also gets a terminated state, but one with no start time.
    return "running" in state or bool(state.get("terminated", {}).get("startedAt"))


def _words(entry: Object) -> str:
    return ": ".join(filter(None, (entry.get("reason"), entry.get("message"))))[:1000]
