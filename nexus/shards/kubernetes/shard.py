"""A Kubernetes cluster as a shard: the installation's namespace, those of the queues, and the nodes."""

import threading
import time
from collections.abc import Iterator

from nexus.admission.capacity import ShardTerms
from nexus.kube.cluster import Cluster
from nexus.shards.kubernetes.jobs import NamespaceJobs
from nexus.shards.kubernetes.nodes import NodeWatch
from nexus.shards.protocol import GATHER_SECONDS, TICK_SECONDS, NodeReport, WatchUpdate


class KubernetesShard(NamespaceJobs):
    def __init__(self, terms: ShardTerms, cluster: Cluster, namespace: str, installation: str) -> None:
        self._news, self._stop = threading.Condition(), threading.Event()
        super().__init__(cluster, namespace, installation, self._news, self._stop, is_of_queue=False)
        self.terms = terms
        self.calls_per_second = cluster.calls_per_second
        self.starts_at_once = False
        self._namespaces: dict[str | None, NamespaceJobs] = {None: self}
        self._node_watch = NodeWatch(cluster, installation, self.job_watch.is_reachable)

    def within(self, namespace: str | None) -> NamespaceJobs:
        if namespace and namespace not in self._namespaces:
            with self._news:
                jobs = NamespaceJobs(
                    self._cluster, namespace, self._installation, self._news, self._stop, is_of_queue=True
                )
                self._namespaces.setdefault(namespace, jobs)
                self._news.notify()
        return self._namespaces[namespace]

    def watch(self) -> Iterator[WatchUpdate]:
        namespaces = self._namespaces.values()
        with self._news:
            for jobs in namespaces:
                jobs.begin_again()
        while True:
            with self._news:
                self._news.wait_for(
                    lambda: self._stop.is_set() or any(jobs.job_watch.has_news for jobs in namespaces),
                    TICK_SECONDS,
                )
                if self._stop.is_set():
                    return
                taken, taken_at = [(jobs, jobs.job_watch.take()) for jobs in namespaces], time.monotonic()
            for jobs, update in taken:
                yield from jobs.hand_over(update)
            if any(update.jobs for _, update in taken):
                self._stop.wait(taken_at + GATHER_SECONDS - time.monotonic())

    def watch_nodes(self) -> Iterator[NodeReport]:
        return self._node_watch.reports()

    def close(self) -> None:
        self._node_watch.close()
        with self._news:
            self._stop.set()
            self._news.notify_all()
            for jobs in self._namespaces.values():
                jobs.object_cache.close()
        self._cluster.close()
