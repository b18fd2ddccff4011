"""Creates, finds and removes the Jobs of one namespace of a cluster."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from msgspec import structs

from nexus.kube.cluster import Cluster, ClusterError, Object, Query, jobs_path
from nexus.kube.dry_run import concerns_one_job, refusal_of_jobs
from nexus.kube.informer import list_all
from nexus.kube.object_cache import ObjectCache
from nexus.kube.reserved import ReservedObjects, UsesReserved
from nexus.runs.jobs import JobResult, JobState, Reason
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.shards.kubernetes.events import current_warnings, is_pulling, reason_named_in, was_last_pod_stopped
from nexus.shards.kubernetes.logs import KubernetesLogs
from nexus.shards.kubernetes.pods import JOB_UID_LABEL, PodState, read_pod
from nexus.shards.kubernetes.status import has_ended, has_lost_member, newest_of, read_job, state_of
from nexus.shards.kubernetes.watch import JobWatch
from nexus.shards.protocol import (
    AnyJob,
    JobRefused,
    NameTaken,
    OutdatedJob,
    ShardUnavailable,
    WatchUpdate,
)
from nexus.templates.jobs import gangs
from nexus.templates.jobs.labels import (
    ANY_RUN,
    ASSIGNED_AT,
    FINISHED,
    GANG,
    INSTALLATION,
    INTERRUPTED,
    attempt_of,
    is_outdated,
)
from nexus.templates.jobs.render import Manifest

T = TypeVar("T")

MAX_SELECTED = 50
IN_DOUBT = (JobResult.INTERRUPTED, JobResult.UNKNOWN)


class NamespaceJobs:
    def __init__(
        self,
        cluster: Cluster,
        namespace: str,
        installation: str,
        news: threading.Condition,
        stop: threading.Event,
        *,
        is_of_queue: bool,
    ) -> None:
        # Updates and Jobs' states give the installation's own namespace as None.
        self._queue_namespace = namespace if is_of_queue else None
        self.object_cache = ObjectCache(cluster, namespace, with_resources=not is_of_queue)
        self._cluster = cluster
        self._namespace = namespace
        self._reserved = ReservedObjects(cluster, namespace)
        self._installation = installation
        self._ours = f"{INSTALLATION}={installation}"
        self._jobs = jobs_path(namespace)
        self._core = f"/api/v1/namespaces/{namespace}"
        self.job_watch = JobWatch(cluster, installation, namespace, self._queue_namespace, news, stop)
        self.logs = KubernetesLogs(cluster, f"{self._core}/pods", self.job_watch.pods_of, self._list_pods)
        self._examined: set[str] = set()

    def create(self, job: Manifest, folder: str | None) -> str:
        if GANG in job["metadata"]["labels"]:
            self._ensure_gang_service()
        try:
            return str(
                self._cluster.call("POST", self._jobs, body=self._reserved.vet(job))["metadata"]["uid"]
            )
        except UsesReserved as error:
            raise JobRefused(str(error)) from None
        except ClusterError as error:
            if error.status == 409:
                return self._adopt(job, error)
            if concerns_one_job(error):
                raise JobRefused(str(error)) from None
            raise _unavailable(error) from None

    def refusal(self) -> str | None:
        error = refusal_of_jobs(self._cluster, self._namespace, {INSTALLATION: self._installation})
        if error is None or error.status == 429:
            # A queue's namespace whose Jobs cannot be watched is closed, while the rest of the shard works.
            return self.job_watch.problem if self._queue_namespace else None
        # A webhook that hangs looks like an outage, except that other calls are answered.
        if error.status in (None, 502, 503, 504):
            try:
                self._cluster.call("GET", "/version")
            except ClusterError:
                return None  # The watch reports an outage, and sees at once when it is over.
            return f"it answers, but not to the creation of a Job, as when a webhook hangs ({error})"
        return str(_unavailable(error))

    def find(self, attempt: AttemptId) -> JobState | None:
        job = self._call_if_present("GET", f"{self._jobs}/{attempt.job_name}")
        record = read_job(job, self._installation, self._queue_namespace) if job else None
        if record is None or record.state.attempt != attempt:
            return None
        pods = self._list_pods(record.state.uid)
        state = state_of(record, pods, lambda uid: current_warnings(self._list_events(uid)))
        state = self._with_stop_events(state)
        rank, kind = (state.condition.rank, state.condition.kind) if state.condition else (None, None)
        pod = newest_of(each for each in pods if each.rank == rank)
        if pod and kind is Reason.IMAGE_PULL and is_pulling(self._list_events(pod.uid)):
            return structs.replace(state, condition=None, message="Its image is being pulled.")
        return state

    def mark_finished(self, attempt: AttemptId, uid: str) -> bool:
        # With a lower limit than its failures so far, the Job would kill a pod that is still finishing up.
        change = {
            "metadata": {"uid": uid, "labels": {FINISHED: "true"}},
            "spec": {"backoffLimit": self.job_watch.failures_of(uid)},
        }
        try:
            self._cluster.call("PATCH", f"{self._jobs}/{attempt.job_name}", body=change)
        except ClusterError as error:
            if error.status not in (400, 403, 404, 409, 422):
                raise _unavailable(error) from None
            return error.status == 404
        return True

    def interrupt(self, attempt: AttemptId, uid: str) -> None:
        """The controller of a suspended Job deletes its pods with their grace, and starts no others."""
        change = {"metadata": {"uid": uid, "labels": {INTERRUPTED: "true"}}, "spec": {"suspend": True}}
        try:
            self._cluster.call("PATCH", f"{self._jobs}/{attempt.job_name}", body=change)
        except ClusterError as error:
            is_another_job = error.status == 422 and "metadata.uid" in str(error)
            if error.status not in (404, 409) and not is_another_job:
                raise _unavailable(error) from None

    def remove(self, name: str, uid: str, propagation: Propagation) -> bool:
        options = {"propagationPolicy": propagation, "gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        # The pods are deleted first. Orphaned pods would run on, and garbage-collected pods would get a grace
        # period, which a kubelet does not reliably cut short. The pods of an ended Job can be left to the
        # collector.
        is_collected = self.job_watch.has_ended(uid) and propagation is Propagation.BACKGROUND
        if not is_collected:
            self._kill_pods(uid)
        answer = self._call_if_present("DELETE", f"{self._jobs}/{name}", body=options)
        if is_collected and not answer:
            self._kill_pods(uid)
        # If the answer is the Job, it still has a finalizer, and its controller may be starting one more pod.
        return not answer or not answer.get("metadata", {}).get("finalizers")

    def inventory(self) -> list[AnyJob]:
        def digest(job: Object) -> AnyJob:
            metadata = job["metadata"]
            return AnyJob(metadata["name"], metadata["uid"], metadata["labels"], has_ended(job))

        try:
            return list_all(self._cluster, self._jobs, {"labelSelector": ANY_RUN}, digest)[0]
        except ClusterError as error:
            raise _unavailable(error) from None

    def hand_over(self, update: WatchUpdate) -> Iterator[WatchUpdate]:
        """Yield the completed update, and afterwards stop the pods that it shows to be unwanted."""
        if update.is_listing:
            self._examined &= {job.uid for job in update.jobs}
        try:
            jobs = self._with_last_pods(update.jobs, self._examined)
        except ShardUnavailable:
            jobs = [self._postponed(job) if job.result in IN_DOUBT else job for job in update.jobs]
        if jobs or update.is_listing or not self._queue_namespace:
            yield structs.replace(update, jobs=jobs)
        with suppress(ShardUnavailable):
            for job in jobs:
                if job.result is None and job.condition:
                    self._stop_sidecars(job.uid)
                is_whole = job.result or job.gone or not has_lost_member(self.job_watch.pods_of(job.uid))
                if not (is_whole or job.failures or self.job_watch.is_interrupted(job.uid)):
                    self.interrupt(job.attempt, job.uid)
            # The garbage collector would give these pods a grace period, in which they run.
            for job_uid in self.job_watch.take_stragglers():
                self._kill_pods(job_uid)

    def begin_again(self) -> None:
        self._examined = set()
        self.job_watch.begin_again()

    def _ensure_gang_service(self) -> None:
        """Look first, since a full quota of Services would refuse even a create that conflicts."""
        if not self._call_if_present("GET", f"{self._core}/services/{gangs.SERVICE_NAME}"):
            try:
                self._cluster.call("POST", f"{self._core}/services", body=gangs.SERVICE)
            except ClusterError as error:
                if error.status != 409:
                    raise _unavailable(error) from None

    def _with_last_pods(self, jobs: Sequence[JobState], examined: set[str]) -> list[JobState]:
        """Read the pods of failed or doubtful Jobs afresh.

        The pods say how a Job ended, and their watch may lag behind that of the Jobs.
        """
        failed = {job.uid for job in jobs if job.ended and job.result is not JobResult.SUCCEEDED} - examined
        wanted = failed | {job.uid for job in jobs if job.result in IN_DOUBT}
        pods: dict[str, list[PodState]] = {uid: [] for uid in wanted}
        # For many Jobs, one list of all our pods is cheaper than a selector that names each Job.
        selector = f"{JOB_UID_LABEL} in ({','.join(wanted)})" if len(wanted) <= MAX_SELECTED else self._ours
        for pod in self._list_if_allowed("pods", {"labelSelector": selector}, read_pod) if wanted else ():
            pods.get(pod.job_uid, []).append(pod)
        examined |= failed
        return [
            self._with_stop_events(self.job_watch.with_pods(job, pods[job.uid])) if job.uid in wanted else job
            for job in jobs
        ]

    def _with_stop_events(self, job: JobState) -> JobState:
        """Settle an unknown result from events.

        A pod that was evicted while nobody watched is gone, but its events stay for an hour.
        """
        if job.result is not JobResult.UNKNOWN:
            return job
        of_container = {"fieldSelector": f"involvedObject.fieldPath=spec.containers{{{job.attempt.run_id}}}"}
        events = self._list_if_allowed("events", of_container, dict)
        is_stopped = was_last_pod_stopped(events, job.attempt.job_name)
        return structs.replace(job, result=JobResult.INTERRUPTED) if is_stopped else job

    def _postponed(self, job: JobState) -> JobState:
        self.job_watch.show_again(job.uid)
        return structs.replace(job, result=None, ended=False)

    def _kill_pods(self, job_uid: str) -> None:
        """Delete a Job's pods at once.

        This is costly, because the API server goes through all of the namespace's pods.
        """
        pods = {"labelSelector": f"{JOB_UID_LABEL}={job_uid}"}
        self._call_if_present("DELETE", f"{self._core}/pods", pods, {"gracePeriodSeconds": 0})

    def _stop_sidecars(self, job_uid: str) -> None:
        """Delete pods in which only a sidecar lives on after the algorithm failed.

        The Job would otherwise neither retry nor fail.
        """
        for pod in self.job_watch.pods_of(job_uid):
            if pod.exit_code and pod.has_live_sidecar and not pod.is_deleted:
                only = {"fieldSelector": f"metadata.name={pod.name}"}
                self._call_if_present("DELETE", f"{self._core}/pods", only)

    def _list_pods(self, job_uid: str) -> list[PodState]:
        return self._list_if_allowed("pods", {"labelSelector": f"{JOB_UID_LABEL}={job_uid}"}, read_pod)

    def _list_events(self, uid: str) -> list[Object]:
        return self._list_if_allowed("events", {"fieldSelector": f"involvedObject.uid={uid}"}, dict)

    def _list_if_allowed(self, plural: str, query: Query, digest: Callable[[Object], T]) -> list[T]:
        try:
            return list_all(self._cluster, f"{self._core}/{plural}", query, digest)[0]
        except ClusterError as error:
            if error.status == 403:
                return []
            raise _unavailable(error) from None

    def _adopt(self, job: Manifest, conflict: ClusterError) -> str:
        name = job["metadata"]["name"]
        existing = self._call_if_present("GET", f"{self._jobs}/{name}")
        if existing is None:  # The conflict was over something else, such as the namespace's quota record.
            raise ShardUnavailable(str(conflict))
        found = read_job(existing, self._installation)
        if found is None or found.state.attempt != attempt_of(job["metadata"]["labels"], self._installation):
            raise NameTaken(name)
        if is_outdated(found.state.assigned_at, job["metadata"]["labels"].get(ASSIGNED_AT)):
            raise OutdatedJob(found.state.uid)
        # The watch may have shown the Job before its attempt was stored, and the Job may never change again.
        self.job_watch.show_again(found.state.uid)
        return found.state.uid

    def _call_if_present(
        self, method: str, path: str, query: Query | None = None, body: Object | None = None
    ) -> Object | None:
        """Make the call.

        Return None if there is no such object, or only one with another UID than the body asks for.
        """
        try:
            return self._cluster.call(method, path, query, body)
        except ClusterError as error:
            if error.status == 404 or (error.status == 409 and body and "preconditions" in body):
                return None
            raise _unavailable(error) from None


def _unavailable(error: ClusterError) -> ShardUnavailable:
    if error.status == 403 and reason_named_in(str(error)) in (Reason.QUOTA, Reason.BEYOND_QUOTA):
        return ShardUnavailable(f"the namespace's quota is full: {error}")
    if error.status == 403 and " cannot " in str(error):
        return ShardUnavailable(f"the kubeconfig lacks a right: {error}")
    return ShardUnavailable(str(error))
