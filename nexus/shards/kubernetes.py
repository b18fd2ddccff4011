"""A Kubernetes cluster as a shard."""

from collections.abc import Iterator

from nexus.admission.capacity import ShardTerms
from nexus.kube.cluster import Cluster, ClusterError, Object, Query
from nexus.runs.jobs import JobState
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.shards.kubernetes_status import JOB_UID_LABEL, read_job
from nexus.shards.kubernetes_watch import JobWatch
from nexus.shards.protocol import JobRefused, NameTaken, ShardUnavailable, Sighting
from nexus.templates.job import Manifest
from nexus.templates.labels import attempt_of


class KubernetesShard:
    def __init__(self, terms: ShardTerms, cluster: Cluster, namespace: str, installation: str) -> None:
        self.terms = terms
        self._cluster = cluster
        self._installation = installation
        self._jobs = f"/apis/batch/v1/namespaces/{namespace}/jobs"
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._watch = JobWatch(cluster, installation, self._jobs, f"/api/v1/namespaces/{namespace}")

    def create(self, job: Manifest, folder: str | None) -> str:
        try:
            return str(self._cluster.call("POST", self._jobs, body=job)["metadata"]["uid"])
        except ClusterError as error:
            if error.status == 409:
                return self._adopt(job, error)
            # Any other 403 is about quota or rights, which an operator can put right while the run waits.
            if error.status in (400, 413, 422) or (error.status == 403 and " denied " in str(error)):
                raise JobRefused(str(error)) from None
            raise ShardUnavailable(str(error)) from None

    def find(self, attempt: AttemptId) -> JobState | None:
        job = self._call_if_present("GET", f"{self._jobs}/{attempt.job_name}")
        state = read_job(job, self._installation) if job else None
        return state if state and state.attempt == attempt else None

    def remove(self, attempt: AttemptId, uid: str, propagation: Propagation) -> bool:
        options = {"propagationPolicy": propagation, "gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        answer = self._call_if_present("DELETE", f"{self._jobs}/{attempt.job_name}", body=options)
        # Whatever the policy: orphaned pods would run on, and collected ones would get a grace period.
        pods = {"labelSelector": f"{JOB_UID_LABEL}={uid}"}
        self._call_if_present("DELETE", self._pods, pods, {"gracePeriodSeconds": 0})
        # A Job that comes back still has a finalizer, and its controller may be starting one more pod.
        return not answer or not answer.get("metadata", {}).get("finalizers")

    def watch(self) -> Iterator[Sighting]:
        return self._watch.sightings()

    def close(self) -> None:
        self._watch.close()
        self._cluster.close()

    def _adopt(self, job: Manifest, conflict: ClusterError) -> str:
        name = job["metadata"]["name"]
        existing = self._call_if_present("GET", f"{self._jobs}/{name}")
        if existing is None:  # The conflict was over something else, such as the namespace's quota record.
            raise ShardUnavailable(str(conflict))
        found = read_job(existing, self._installation)
        if found is None or found.attempt != attempt_of(job["metadata"]["labels"], self._installation):
            raise NameTaken(name)
        return found.uid

    def _call_if_present(
        self, method: str, path: str, query: Query | None = None, body: Object | None = None
    ) -> Object | None:
        """None if there is no such object, or only one with another UID than the body asks for."""
        try:
            return self._cluster.call(method, path, query, body)
        except ClusterError as error:
            if error.status == 404 or (error.status == 409 and body and "preconditions" in body):
                return None
            raise ShardUnavailable(str(error)) from None
