"""Follows a cluster's Jobs and pods, and hands over the Jobs whose state has changed."""

import threading
from collections.abc import Callable, Iterator
from functools import partial

import structlog
from msgspec import structs

from nexus.kube.cluster import Cluster, ClusterError
from nexus.kube.mirror import MAX_PAUSE_SECONDS, Changed, Listed, mirror
from nexus.runs.jobs import JobState
from nexus.shards.kubernetes_status import PodState, read_failed_create, read_job, read_pod, with_pods
from nexus.shards.protocol import Sighting
from nexus.templates.labels import INSTALLATION

log = structlog.get_logger()

_PodMirror = Callable[[], Iterator[Listed[PodState] | Changed[PodState] | ClusterError]]
_PodsByJob = dict[str, dict[str, PodState]]


class JobWatch:
    """Changes are merged by Job while the reader is busy, so a slow reader costs no memory."""

    def __init__(self, cluster: Cluster, installation: str, jobs_path: str, core_path: str) -> None:
        self._stop = threading.Event()
        ours = {"labelSelector": f"{INSTALLATION}={installation}"}
        # When a quota or a missing service account keeps a pod from being created, only an event says so.
        failed_creates = {"fieldSelector": "involvedObject.kind=Job,reason=FailedCreate"}
        digest_job = partial(read_job, installation=installation)
        self._mirror_jobs = partial(mirror, cluster, jobs_path, ours, digest_job, self._stop)
        self._pod_sources: dict[_PodMirror, _PodsByJob] = {
            partial(mirror, cluster, f"{core_path}/pods", ours, read_pod, self._stop): {},
            partial(
                mirror, cluster, f"{core_path}/events", failed_creates, read_failed_create, self._stop
            ): {},
        }
        self._news = threading.Condition()
        self._following = False
        self._jobs: dict[str, JobState] = {}
        self._changed: set[str] = set()
        self._health: Sighting | None = None  # The last listing or outage.
        self._health_is_news = False

    def sightings(self) -> Iterator[Sighting]:
        with self._news:
            self._health_is_news = self._health is not None
            if not self._following:
                self._following = True
                for follow in (
                    self._follow_jobs,
                    *(partial(self._follow_pods, each) for each in self._pod_sources),
                ):
                    threading.Thread(target=self._keep, args=[follow], name="watch", daemon=True).start()
        while True:
            with self._news:
                self._news.wait_for(lambda: self._changed or self._health_is_news or self._stop.is_set())
                if self._stop.is_set():
                    return
                sighting = self._take()
            yield sighting

    def close(self) -> None:
        with self._news:
            self._stop.set()
            self._news.notify_all()

    def _take(self) -> Sighting:
        health = self._health if self._health_is_news and self._health else Sighting()
        uids = self._jobs.keys() if health.is_listing else self._changed & self._jobs.keys()
        jobs = [with_pods(self._jobs[uid], self._pods_of(uid)) for uid in uids]
        for job in jobs:
            if job.gone:
                del self._jobs[job.uid]
        self._changed, self._health_is_news = set(), False
        return structs.replace(health, jobs=jobs)

    def _keep(self, follow: Callable[[], None]) -> None:
        while not self._stop.is_set():
            try:
                follow()
            except Exception:
                log.exception("watch_failed")
                self._stop.wait(MAX_PAUSE_SECONDS)

    def _follow_jobs(self) -> None:
        for event in self._mirror_jobs():
            with self._news:
                match event:
                    case ClusterError():
                        self._health, self._health_is_news = Sighting(problem=str(event)), True
                    case Listed(jobs):
                        # A deleted Job that has not been handed over yet may carry its outcome.
                        unreported = [job for job in self._jobs.values() if job.gone]
                        self._jobs = {job.uid: job for job in (*unreported, *jobs) if job}
                        self._health, self._health_is_news = Sighting(is_listing=True), True
                    case Changed(JobState() as job, deleted):
                        self._jobs[job.uid] = structs.replace(job, gone=deleted)
                        self._changed.add(job.uid)
                self._news.notify()

    def _follow_pods(self, source: _PodMirror) -> None:
        """These only add detail, so a shard stays usable when they cannot be read."""
        known = self._pod_sources[source]
        for event in source():
            with self._news:
                match event:
                    case ClusterError():
                        log.debug("pods_not_watched", reason=str(event))
                    case Listed(pods):
                        known.clear()
                        for pod in pods:
                            self._remember(known, pod)
                    case Changed(pod, deleted=False):
                        self._remember(known, pod)
                    case Changed(pod):
                        known.get(pod.job_uid, {}).pop(pod.name, None)
                        if not known.get(pod.job_uid):
                            known.pop(pod.job_uid, None)
                self._news.notify()

    def _remember(self, known: _PodsByJob, pod: PodState) -> None:
        if known.setdefault(pod.job_uid, {}).get(pod.name) != pod:
            known[pod.job_uid][pod.name] = pod
            self._changed.add(pod.job_uid)

    def _pods_of(self, job_uid: str) -> list[PodState]:
        return [pod for known in self._pod_sources.values() for pod in known.get(job_uid, {}).values()]
