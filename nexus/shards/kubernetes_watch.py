"""Follows a cluster's Jobs and pods, and hands over the Jobs whose state has changed."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import structlog
from msgspec import structs

from nexus.kube.cluster import Cluster, ClusterError
from nexus.kube.mirror import MAX_PAUSE_SECONDS, Changed, Listed, mirror
from nexus.runs.jobs import JobState
from nexus.shards.kubernetes_status import PodState, read_job, read_pod, with_pods
from nexus.shards.protocol import Sighting
from nexus.templates.labels import INSTALLATION

log = structlog.get_logger()


class JobWatch:
    """Changes are merged by Job while the reader is busy, so a slow reader costs no memory."""

    def __init__(self, cluster: Cluster, installation: str, jobs_path: str, pods_path: str) -> None:
        self._stop = threading.Event()
        selector = f"{INSTALLATION}={installation}"
        digest_job = partial(read_job, installation=installation)
        self._mirror_jobs = partial(mirror, cluster, jobs_path, selector, digest_job, self._stop)
        self._mirror_pods = partial(mirror, cluster, pods_path, selector, read_pod, self._stop)
        self._news = threading.Condition()
        self._following = False
        self._jobs: dict[str, JobState] = {}
        self._pods: dict[str, dict[str, PodState]] = defaultdict(dict)
        self._changed: set[str] = set()
        self._health: Sighting | None = None  # The last listing or outage.
        self._health_is_news = False

    def sightings(self) -> Iterator[Sighting]:
        with self._news:
            self._health_is_news = self._health is not None
            if not self._following:
                self._following = True
                for follow in (self._follow_jobs, self._follow_pods):
                    threading.Thread(
                        target=self._keep, args=[follow], name=follow.__name__, daemon=True
                    ).start()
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
        jobs = [with_pods(self._jobs[uid], self._pods.get(uid, {}).values()) for uid in uids]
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

    def _follow_pods(self) -> None:
        """Pods only add detail, so a shard stays usable when they cannot be read."""
        for event in self._mirror_pods():
            with self._news:
                match event:
                    case ClusterError():
                        log.debug("pods_not_watched", reason=str(event))
                    case Listed(pods):
                        self._pods.clear()
                        for pod in pods:
                            self._remember(pod)
                    case Changed(pod, deleted=False):
                        self._remember(pod)
                    case Changed(pod):
                        self._pods[pod.job_uid].pop(pod.name, None)
                        if not self._pods[pod.job_uid]:
                            del self._pods[pod.job_uid]
                self._news.notify()

    def _remember(self, pod: PodState) -> None:
        if self._pods[pod.job_uid].get(pod.name) != pod:
            self._pods[pod.job_uid][pod.name] = pod
            self._changed.add(pod.job_uid)
