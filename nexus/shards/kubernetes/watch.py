"""Follows a namespace's Jobs, pods and events, and hands over the Jobs whose state has changed."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import structlog
from msgspec import structs

from nexus.kube.cluster import Cluster, ClusterError, jobs_path
from nexus.kube.informer import Changed, Listed, follow
from nexus.runs.jobs import JobState, Reason
from nexus.shards.kubernetes.events import WarningEvent, read_event
from nexus.shards.kubernetes.pods import PodState, is_overdue, node_lost, read_pod
from nexus.shards.kubernetes.status import JobRecord, newest_of, read_job, state_of
from nexus.shards.protocol import WatchUpdate
from nexus.templates.jobs.labels import INSTALLATION

log = structlog.get_logger()

WARNING_SELECTORS = (
    "involvedObject.kind=Job,reason=FailedCreate",
    "involvedObject.kind=Pod,reason=FailedMount",
)
MAX_DEPARTED = 1000


class JobWatch:
    """Watches a namespace's Jobs.

    Changes are merged by Job while the reader is busy, so a slow reader costs no memory.
    """

    def __init__(
        self,
        cluster: Cluster,
        installation: str,
        namespace: str,
        queue_namespace: str | None,
        news: threading.Condition,
        stop: threading.Event,
    ) -> None:
        """`queue_namespace` is None for the installation's own namespace, and otherwise equals `namespace`.

        The watches of one shard share `news` and `stop`.
        """
        self._queue_namespace, self._news, self._stop = queue_namespace, news, stop
        core_path = f"/api/v1/namespaces/{namespace}"
        self._follow = partial(follow, cluster, self._stop, self._news)
        ours = {"labelSelector": f"{INSTALLATION}={installation}"}
        self._unstarted: list[Callable[[], None]] = [
            partial(
                self._follow,
                jobs_path(namespace),
                ours,
                partial(read_job, installation=installation, namespace=queue_namespace),
                self._on_job,
            ),
            partial(self._follow, f"{core_path}/pods", ours, read_pod, self._on_pod),
        ]
        # Each selector has its warnings by the UID of the object that they concern, and then by the event's
        # name.
        self._warnings: list[dict[str, dict[str, WarningEvent]]] = []
        for selector in WARNING_SELECTORS:
            self._warnings.append({})
            on_event = partial(self._on_warning, self._warnings[-1])
            self._unstarted.append(
                partial(
                    self._follow, f"{core_path}/events", {"fieldSelector": selector}, read_event, on_event
                )
            )
        self._jobs: dict[str, JobRecord] = {}
        # The keys are the Job's UID, and then the pod's UID.
        self._pods: dict[str, dict[str, PodState]] = defaultdict(dict)
        self._job_of_pod: dict[str, str] = {}
        # These deleted pods have yet to stop. The keys are their UIDs.
        self._stopping: dict[str, PodState] = {}
        self._changed: set[str] = set()
        # This has the deleted Jobs, with the pods that had started by then.
        self._departed: dict[str, set[str]] = {}
        self._with_stragglers: set[str] = set()
        self._health: WatchUpdate | None = None  # This is the last listing or outage.
        self._health_is_news = False

    @property
    def has_news(self) -> bool:
        return bool(self._changed or self._health_is_news or self._unstarted)

    @property
    def problem(self) -> str | None:
        return self._health.problem if self._health else None

    def begin_again(self) -> None:
        """Make the next update a listing, or the outage that prevents one."""
        with self._news:
            self._health_is_news = self._health is not None

    def is_reachable(self) -> bool:
        return self._health is not None and not self._health.problem

    def pods_of(self, job_uid: str) -> list[PodState]:
        with self._news:
            return list(self._pods.get(job_uid, {}).values())

    def has_ended(self, job_uid: str) -> bool:
        with self._news:
            return job_uid in self._jobs and self._jobs[job_uid].state.ended

    def failures_of(self, job_uid: str) -> int:
        with self._news:
            return self._jobs[job_uid].state.failures if job_uid in self._jobs else 0

    def is_interrupted(self, job_uid: str) -> bool:
        with self._news:
            return job_uid in self._jobs and self._jobs[job_uid].is_interrupted

    def show_again(self, job_uid: str) -> None:
        with self._news:
            self._changed.add(job_uid)

    def take_stragglers(self) -> set[str]:
        """Return the UIDs of deleted Jobs that have a pod about to start.

        This happens when the Job controller acts on a stale cache.
        """
        with self._news:
            taken, self._with_stragglers = self._with_stragglers, set()
        return taken

    def with_pods(self, job: JobState, pods: Iterable[PodState]) -> JobState:
        """Return the Job's state, given pods that were read more recently than the watch has seen them."""
        with self._news:
            if (record := self._jobs.get(job.uid)) is None:
                return job
            known = self._pods.get(job.uid, {})
            merged = known | {pod.uid: _following(known.get(pod.uid), pod) for pod in pods}
            return state_of(record, merged.values(), self._warnings_about)

    def take(self) -> WatchUpdate:
        """Return what has changed since the last call. The caller holds `news`."""
        while self._unstarted:
            threading.Thread(target=self._unstarted.pop(), name="watch", daemon=True).start()
        self._note_overdue_pods()
        health = self._health if self._health_is_news and self._health else WatchUpdate()
        uids = self._jobs.keys() if health.is_listing else self._changed & self._jobs.keys()
        jobs = [
            state_of(self._jobs[uid], self._pods.get(uid, {}).values(), self._warnings_about) for uid in uids
        ]
        for job in jobs:
            if job.gone:
                del self._jobs[job.uid]
                self._forget_pods(job.uid)
        self._changed, self._health_is_news = set(), False
        return structs.replace(health, jobs=jobs, namespace=self._queue_namespace)

    def _note_overdue_pods(self) -> None:
        """Mark overdue pods as lost.

        A pod on a dead node is never reported to have stopped, so only the clock can tell.
        """
        for pod in [pod for pod in self._stopping.values() if is_overdue(pod, time.time())]:
            del self._stopping[pod.uid]
            self._remember(structs.replace(pod, condition=node_lost(pod.name, pod.node)))

    def _on_job(self, event: Listed[JobRecord | None] | Changed[JobRecord | None] | ClusterError) -> None:
        match event:
            case ClusterError():
                self._health, self._health_is_news = WatchUpdate(problem=str(event)), True
            case Listed(jobs):
                # A deleted Job that has not been handed over yet may carry its outcome.
                unreported = [job for job in self._jobs.values() if job.state.gone]
                self._jobs = {job.state.uid: job for job in (*unreported, *jobs) if job}
                self._health, self._health_is_news = WatchUpdate(is_listing=True), True
            case Changed(JobRecord(state) as job, deleted):
                self._jobs[state.uid] = structs.replace(job, state=structs.replace(state, gone=deleted))
                self._changed.add(state.uid)
                if deleted:
                    self._note_departure(state.uid)

    def _note_departure(self, job_uid: str) -> None:
        pods = self.pods_of(job_uid)
        # Pods that have started are left to the clean-up, which first stores their log.
        self._departed[job_uid] = {pod.uid for pod in pods if pod.started}
        if len(self._departed) > MAX_DEPARTED:
            del self._departed[next(iter(self._departed))]
        for pod in pods:
            self._note_if_straggler(pod)

    def _note_if_straggler(self, pod: PodState) -> None:
        spared = self._departed.get(pod.job_uid)
        if spared is not None and pod.uid not in spared and not pod.is_killed:
            self._with_stragglers.add(pod.job_uid)

    def _on_pod(self, event: Listed[PodState] | Changed[PodState] | ClusterError) -> None:
        """Apply an event about pods.

        Pods and events only add detail, so a shard stays usable when they cannot be read.
        """
        match event:
            case ClusterError():
                log.debug("pods_not_watched", reason=str(event))
            case Listed(pods):
                listed = {pod.uid for pod in pods}
                for pod in pods:
                    self._remember(pod)
                for known in [pod for of_job in self._pods.values() for pod in of_job.values()]:
                    if known.uid not in listed:
                        self._on_pod(Changed(known, deleted=True))
            case Changed(pod, deleted=False):
                self._remember(pod)
            case Changed(pod):
                # At a deadline the pods are deleted first, so the newest is remembered for as long as its Job
                # is.
                pod = structs.replace(pod, is_deleted=True, is_killed=True, stop_by=None)
                self._remember(structs.replace(pod, released_at=pod.released_at or time.time()))
                of_job = [each for each in self._pods[pod.job_uid].values() if each.rank == pod.rank]
                kept = newest_of(of_job) if pod.job_uid in self._jobs else None
                for each in of_job:
                    if each.is_deleted and each is not kept:
                        self._forget_pod(each)

    def _on_warning(
        self,
        known: dict[str, dict[str, WarningEvent]],
        event: Listed[WarningEvent] | Changed[WarningEvent] | ClusterError,
    ) -> None:
        match event:
            case ClusterError():
                log.debug("events_not_watched", reason=str(event))
            case Listed(warnings):
                known.clear()
                for warning in warnings:
                    self._on_warning(known, Changed(warning, deleted=False))
            case Changed(warning, deleted=False):
                known.setdefault(warning.subject_uid, {})[warning.name] = warning
                self._changed.add(self._job_of_pod.get(warning.subject_uid, warning.subject_uid))
            case Changed(warning):
                known.get(warning.subject_uid, {}).pop(warning.name, None)
                if not known.get(warning.subject_uid):
                    known.pop(warning.subject_uid, None)

    def _warnings_about(self, uid: str) -> list[WarningEvent]:
        return [warning for known in self._warnings for warning in known.get(uid, {}).values()]

    def _remember(self, pod: PodState) -> None:
        before = self._pods[pod.job_uid].get(pod.uid)
        if (pod := _following(before, pod)) != before:
            self._pods[pod.job_uid][pod.uid] = pod
            self._job_of_pod[pod.uid] = pod.job_uid
            self._changed.add(pod.job_uid)
            self._note_if_straggler(pod)
            self._stopping.pop(pod.uid, None)
            if pod.stop_by and not (pod.condition and pod.condition.kind is Reason.NODE_LOST):
                self._stopping[pod.uid] = pod

    def _forget_pod(self, pod: PodState) -> None:
        self._stopping.pop(pod.uid, None)
        del self._pods[pod.job_uid][pod.uid], self._job_of_pod[pod.uid]
        if not self._pods[pod.job_uid]:
            del self._pods[pod.job_uid]

    def _forget_pods(self, job_uid: str) -> None:
        for pod in list(self._pods.get(job_uid, {}).values()):
            self._forget_pod(pod)


def _following(before: PodState | None, pod: PodState) -> PodState:
    """Carry facts over from the pod's last state.

    A deleted pod no longer shows what it was waiting for, nor whether it had ended by then.
    """
    if before is None:
        return pod
    if before.exited_by_itself:
        pod = structs.replace(pod, exited_by_itself=True)
    if pod.is_deleted and not (pod.condition or pod.started):
        pod = structs.replace(pod, condition=before.condition)
    return pod
