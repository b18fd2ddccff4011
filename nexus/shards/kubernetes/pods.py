"""Reads a pod's state, and what has gone wrong with it, from its status."""

import re
from datetime import datetime

from msgspec import Struct

from nexus.kube.cluster import Object
from nexus.runs.jobs import Condition, Reason
from nexus.shards.kubernetes.events import reason_named_in, words_of
from nexus.templates.jobs.gangs import INDEX
from nexus.templates.jobs.labels import RUN_ID
from nexus.templates.tiers import RESOURCES

JOB_UID_LABEL = "batch.kubernetes.io/controller-uid"
# This is counted from the end of a deleted pod's grace period. It also covers a difference of clocks.
OVERDUE_SECONDS = 30

_WAITING = {
    "InvalidImageName": Reason.INVALID_IMAGE,
    "ErrImagePull": Reason.IMAGE_PULL,
    "ImagePullBackOff": Reason.IMAGE_PULL,
    "ErrImageNeverPull": Reason.IMAGE_PULL,
    "ImageInspectError": Reason.IMAGE_PULL,
    "RegistryUnavailable": Reason.IMAGE_PULL,
    "SignatureValidationFailed": Reason.IMAGE_PULL,
    "CreateContainerConfigError": Reason.CONTAINER_REFUSED,
    "CreateContainerError": Reason.CONTAINER_REFUSED,
    # Only a sidecar is ever started again in its pod. The algorithm waits until that has started.
    "CrashLoopBackOff": Reason.CONTAINER_REFUSED,
}
_DIGEST = re.compile(r"sha\d+:[0-9a-f]{64,128}$")


class PodState(Struct, frozen=True):
    name: str
    uid: str
    job_uid: str
    created: str
    started: bool = False
    is_deleted: bool = False
    is_killed: bool = False  # The pod was deleted without a grace period.
    exit_code: int | None = None  # This is the exit code of the algorithm's container.
    # If this is false, the exit code may be the answer to the signal that stopped the pod.
    exited_by_itself: bool = False
    has_failed: bool = False  # The pod as a whole has failed, which a sidecar's exit code can bring about.
    node: str = ""
    # This is the end of the grace period, while the pod is deleted and has not stopped.
    stop_by: float | None = None
    started_at: float | None = None  # This is when the algorithm's container started, in whole seconds.
    ended_at: float | None = None
    has_live_sidecar: bool = False
    awaits_volumes: bool = False
    condition: Condition | None = None
    activity: str | None = None
    image_digest: str | None = None
    # A pod holds its room from when its node accepts it, while its images are pulled too.
    accepted_at: float | None = None
    released_at: float | None = None
    rank: int | None = None  # This is set for a member of a gang.

    @property
    def is_live(self) -> bool:
        """Whether a process of the pod runs, or may yet start."""
        return self.stop_by is not None or not (
            self.is_deleted or self.has_failed or self.exit_code is not None
        )


def read_pod(pod: Object) -> PodState:
    metadata, status = pod["metadata"], pod.get("status") or {}
    labels = metadata.get("labels") or {}
    states = {entry["name"]: entry.get("state") or {} for entry in status.get("containerStatuses") or ()}
    own = states.pop(labels.get(RUN_ID), {})
    conditions = {entry["type"]: entry for entry in status.get("conditions") or ()}
    # A pod deleted before it could start also gets a terminated state, but one with no start time.
    ended = own["terminated"] if own.get("terminated", {}).get("startedAt") else None
    phase, node = status.get("phase"), pod["spec"].get("nodeName", "")
    exit_code = ended["exitCode"] if ended else 0 if phase == "Succeeded" else None
    started = exit_code is not None or "running" in own
    waiting, deletion = own.get("waiting"), metadata.get("deletionTimestamp")
    # The kubelet gives a reason for a pod that it has evicted, or stopped for its node's shutdown.
    is_stopped = deletion or _is_true(conditions, "DisruptionTarget") or status.get("reason")
    is_live = bool(node) and phase not in ("Succeeded", "Failed")
    if is_live and _has_silent_node(conditions):
        condition: Condition | None = node_lost(metadata["name"], node)
    else:
        condition = _failure(pod, conditions, ended) or (
            None if started else _obstacle(status, conditions, own)
        )
    return PodState(
        metadata["name"],
        metadata["uid"],
        labels.get(JOB_UID_LABEL, ""),
        metadata.get("creationTimestamp", ""),
        started=started,
        is_deleted="deletionTimestamp" in metadata,
        is_killed=metadata.get("deletionGracePeriodSeconds") == 0,
        exit_code=exit_code,
        exited_by_itself=exit_code is not None and not is_stopped,
        has_failed=phase == "Failed",
        node=node,
        stop_by=datetime.fromisoformat(deletion).timestamp() if deletion and is_live else None,
        started_at=_seconds((ended or own.get("running") or {}).get("startedAt")),
        ended_at=_seconds(ended.get("finishedAt") if ended else None),
        has_live_sidecar=any("terminated" not in state for state in states.values()),
        awaits_volumes=not (started or _is_true(conditions, "PodReadyToStartContainers")),
        condition=condition,
        activity=words_of(waiting) if waiting else None,
        image_digest=_image_digest(status, labels.get(RUN_ID)),
        accepted_at=_seconds(status.get("startTime")),
        released_at=None if is_live else _last_exit(status),
        rank=int(rank) if (rank := (metadata.get("annotations") or {}).get(INDEX, "")).isdecimal() else None,
    )


def _exits(status: Object, *fields: str) -> list[tuple[str, Object]]:
    entries = (entry for field in fields for entry in status.get(field) or ())
    return [
        (each["name"], ended) for each in entries if (ended := (each.get("state") or {}).get("terminated"))
    ]


def _last_exit(status: Object) -> float | None:
    """A pod that its node rejected has no container that ended, and held nothing."""
    exits = _exits(status, "containerStatuses", "initContainerStatuses")
    times = [ended["finishedAt"] for _, ended in exits if ended.get("finishedAt")]
    if times:
        return _seconds(max(times))
    return None if exits else _seconds(status.get("startTime"))


def _image_digest(status: Object, container: str | None) -> str | None:
    """A runtime gives the digest after the image's name, or alone for an image that came from no registry."""
    ids = (
        each.get("imageID", "") for each in status.get("containerStatuses") or () if each["name"] == container
    )
    return match[0] if (match := _DIGEST.search(next(ids, ""))) else None


def node_lost(pod_name: str, node: str) -> Condition:
    return Condition(
        Reason.NODE_LOST, f"Node {node} does not answer, and pod {pod_name} may still run there."
    )


def is_overdue(pod: PodState, now: float) -> bool:
    return pod.stop_by is not None and now > pod.stop_by + OVERDUE_SECONDS


def _is_true(conditions: dict[str, Object], name: str) -> bool:
    return conditions.get(name, {}).get("status") == "True"


def _has_silent_node(conditions: dict[str, Object]) -> bool:
    """Return whether the pod's node has stopped reporting.

    The node controller marks such a node's pods as not ready, whereas a kubelet that did so would say why.
    """
    ready = conditions.get("Ready", {})
    is_unexplained = ready.get("status") == "False" and ready.get("reason") in (None, "NodeNotReady")
    return is_unexplained and _is_true(conditions, "ContainersReady")


def _seconds(time: str | None) -> float | None:
    return datetime.fromisoformat(time).timestamp() if time else None


def _failure(pod: Object, conditions: dict[str, Object], ended: Object | None) -> Condition | None:
    name, status = pod["metadata"]["name"], pod.get("status") or {}
    if ended and ended["exitCode"] == 0 and status.get("phase") != "Failed":
        return None
    kind, sentences = Reason.EXIT, []
    disruption = conditions.get("DisruptionTarget", {})
    if disruption.get("status") == "True" or status.get("reason") == "Evicted":
        kind = Reason.EVICTION
        sentences.append(f"Pod {name} was evicted ({words_of(status) or words_of(disruption)}).")
    elif status.get("phase") == "Failed" and status.get("reason"):
        # For example, a node has rejected the pod.
        sentences.append(f"Pod {name} failed ({words_of(status)}).")
    if not ended and not sentences and (failed := _failed_init_container(pod)):
        how = f"exited with code {failed[1]['exitCode']} ({failed[1].get('reason', 'no reason given')})"
        text = f"Init container {failed[0]} of pod {name} {how}."
        return Condition(Reason.EXIT, text, failed[1].get("message", ""))
    if ended:
        container = pod["metadata"]["labels"][RUN_ID]
        how = f"exited with code {ended['exitCode']} ({ended.get('reason', 'no reason given')})"
        sentences.append(f"Container {container} of pod {name} {how}.")
        if ended.get("reason") == "OOMKilled":  # Exit code 137 alone could be any SIGKILL.
            kind = Reason.OUT_OF_MEMORY
            sentences.append(_memory_limit(pod, container))
    # Our Jobs have the kubelet put the end of a failed container's log into that message.
    last_lines, exit_code = (ended.get("message", ""), ended["exitCode"]) if ended else ("", None)
    return Condition(kind, " ".join(sentences), last_lines, exit_code) if sentences else None


def _failed_init_container(pod: Object) -> tuple[str, Object] | None:
    """A sidecar is not to blame, since it is started again, and is only stopped when the pod has failed."""
    sidecars = {each["name"] for each in pod["spec"].get("initContainers", ()) if each.get("restartPolicy")}
    exits = _exits(pod.get("status") or {}, "initContainerStatuses")
    return next((each for each in exits if each[1]["exitCode"] and each[0] not in sidecars), None)


def _memory_limit(pod: Object, container: str) -> str:
    resources = next(
        each.get("resources", {}) for each in pod["spec"]["containers"] if each["name"] == container
    )
    limits = resources.get("limits", {})
    limit = next((limits[each["memory"]] for each in RESOURCES.values() if each["memory"] in limits), None)
    return f"Its memory limit is {limit}." if limit else "It has no memory limit, so its node ran out."


def _obstacle(status: Object, conditions: dict[str, Object], own: Object) -> Condition | None:
    if (scheduled := conditions.get("PodScheduled", {})).get("status") == "False":
        return Condition(
            reason_named_in(scheduled.get("message", "")) or Reason.UNSCHEDULABLE, words_of(scheduled)
        )
    for state in (*(entry.get("state") or {} for entry in status.get("initContainerStatuses") or ()), own):
        waiting = state.get("waiting", {})
        if kind := _WAITING.get(waiting.get("reason")):
            named = reason_named_in(waiting.get("message", "")) if kind is Reason.CONTAINER_REFUSED else None
            return Condition(named or kind, words_of(waiting))
    return None
