"""Follows a cluster's nodes and every pod on them, whoever made it, and hands over the nodes that change."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
from msgspec import Struct, structs

from nexus.kube.cluster import Cluster, ClusterError, Object
from nexus.kube.informer import Changed, Listed, follow
from nexus.placement import Node, Taint
from nexus.placement.amounts import UNSTATED, Amounts, amounts_of, pod_requests, total
from nexus.placement.cpusets import TOPOLOGIES_PATH, pinned_by_koordinator
from nexus.placement.pinning import CpuReport, Pins, kubelet_pins, kubelet_uid, read_report, with_pinning
from nexus.shards.protocol import GATHER_SECONDS, TICK_SECONDS, NodeReport
from nexus.templates.jobs.labels import attempt_of
from nexus.templates.tiers import RESOURCES

NODES, PODS = "nodes", "pods"
HOLDING_A_NODE = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
# For this long, the last view of the nodes stands in for one that cannot be refreshed while Jobs still can.
STALE_SECONDS = 60

_OF_TIERS = {name for names in RESOURCES.values() for name in names.values()}


class NodePod(Struct, frozen=True):
    """What one pod holds of its node, whoever made the pod."""

    uid: str
    node: str
    requests: Amounts
    padding: Amounts
    job: str | None  # This is the pod's Job, if that belongs to this installation.
    limits: Amounts
    pins: Pins | None


def read_node(node: Object) -> Node:
    spec = node.get("spec") or {}
    return Node(
        node["metadata"]["name"],
        amounts_of((node.get("status") or {}).get("allocatable")),
        labels=node["metadata"].get("labels") or {},
        taints=msgspec.convert(spec.get("taints") or (), tuple[Taint, ...]),
        unschedulable=bool(spec.get("unschedulable")),
    )


def read_node_pod(pod: Object, installation: str) -> NodePod:
    spec, metadata = pod["spec"], pod["metadata"]
    held = partial(pod_requests, spec, status=pod.get("status"))
    requests, padded = held(), held(UNSTATED)
    padding = {name: more for name in UNSTATED if (more := padded.get(name, 0) - requests.get(name, 0))}
    attempt = attempt_of(metadata.get("labels") or {}, installation)
    limits = {name: each for name, each in held(side="limits").items() if name in _OF_TIERS}
    count, by_koordinator = kubelet_pins(pod), pinned_by_koordinator(metadata.get("annotations") or {})
    pins = Pins(kubelet_uid(pod), count, by_koordinator, bool(attempt)) if count or by_koordinator else None
    job = attempt.job_name if attempt else None
    return NodePod(metadata["uid"], spec.get("nodeName", ""), requests, padding, job, limits, pins)


class NodeWatch:
    def __init__(self, cluster: Cluster, installation: str, is_reachable: Callable[[], bool]) -> None:
        self._is_reachable = is_reachable
        self._stop = threading.Event()
        self._news = threading.Condition()
        following = partial(follow, cluster, self._stop, self._news)
        read_pod = partial(read_node_pod, installation=installation)
        self._unstarted: list[Callable[[], None]] = [
            partial(following, f"/api/v1/{NODES}", {}, read_node, self._on_node),
            partial(following, f"/api/v1/{PODS}", {"fieldSelector": HOLDING_A_NODE}, read_pod, self._on_pod),
            partial(following, TOPOLOGIES_PATH, {}, read_report, self._on_report),
        ]
        self._nodes: dict[str, Node] = {}
        # The keys are nodes, and then the pods' UIDs.
        self._pods: dict[str, dict[str, NodePod]] = defaultdict(dict)
        self._reports: dict[str, CpuReport] = {}
        self._no_report = CpuReport("")
        self._listed: set[str] = set()
        self._failures: dict[str, ClusterError] = {}
        self._changed: set[str] = set()

    def reports(self) -> Iterator[NodeReport]:
        with self._news:
            while self._unstarted:
                threading.Thread(target=self._unstarted.pop(), name="watch", daemon=True).start()
        told: dict[str, Node] | None = None
        told_list_error, stale_at = None, time.monotonic() + STALE_SECONDS
        while not self._stop.wait(GATHER_SECONDS):
            with self._news:
                is_current = len(self._listed) == 2 and not self._failures
                if not (is_current and (self._changed or told is None)):
                    self._news.wait(TICK_SECONDS)
                    is_current = len(self._listed) == 2 and not self._failures
                if is_current or not self._is_reachable():
                    stale_at = time.monotonic() + STALE_SECONDS
                report, list_error = NodeReport(), self._list_error(stale_at)
                if is_current:
                    report, told = self._take(told)
                    told_list_error = None
                elif list_error not in (None, told_list_error):
                    report, told, told_list_error = NodeReport((), True, list_error), None, list_error
            yield report

    def close(self) -> None:
        with self._news:
            self._stop.set()
            self._news.notify_all()

    def _list_error(self, stale_at: float) -> str | None:
        for kind, error in sorted(self._failures.items()):
            if error.status == 403:
                return f"its kubeconfig may not list and watch the cluster's {kind}"
        if time.monotonic() < stale_at:
            return None
        return "; ".join(map(str, self._failures.values())) or "listing its nodes and pods takes too long"

    def _take(self, told: dict[str, Node] | None) -> tuple[NodeReport, dict[str, Node]]:
        changed, self._changed = self._changed, set()
        if told is None or any(name in told and name not in self._nodes for name in changed):
            told = {name: self._occupied(name) for name in self._nodes}
            return NodeReport(list(told.values()), is_whole=True), told
        news = [
            node for node in map(self._occupied, changed & self._nodes.keys()) if node != told.get(node.name)
        ]
        told.update((node.name, node) for node in news)
        return NodeReport(news), told

    def _occupied(self, name: str) -> Node:
        pods = self._pods.get(name, {}).values()
        node = structs.replace(
            self._nodes[name],
            limits=dict(total(each.limits for each in pods)),
            requested=dict(total(each.requests for each in pods)),
            padding=dict(total(each.padding for each in pods)),
            held_by_runs=dict(total(each.requests for each in pods if each.job)),
            jobs=tuple(sorted(each.job for each in pods if each.job)),
        )
        report = self._reports.get(name, self._no_report)
        return with_pinning(node, report, (each.pins for each in pods if each.pins))

    def _on_report(self, event: Listed[CpuReport] | Changed[CpuReport] | ClusterError) -> None:
        """Apply an event about CPU reports.

        Most clusters have no such kind, and only pinned runs depend on it.
        """
        match event:
            case ClusterError(status=404):
                self._replace_reports([])
            case ClusterError(status=403):
                self._replace_reports([], "we may not list and watch noderesourcetopologies")
            case Listed(reports):
                self._replace_reports(reports)
            case Changed(report, deleted):
                self._changed.add(report.node)
                self._reports[report.node] = report
                if deleted:
                    del self._reports[report.node]

    def _replace_reports(self, reports: list[CpuReport], problem: str | None = None) -> None:
        self._changed.update(self._reports, (each.node for each in reports))
        self._changed.update(self._nodes if problem != self._no_report.problem else ())
        self._reports, self._no_report = {each.node: each for each in reports}, CpuReport("", problem)

    def _on_node(self, event: Listed[Node] | Changed[Node] | ClusterError) -> None:
        match event:
            case ClusterError():
                self._failures[NODES] = event
            case Listed(nodes):
                self._changed.update(self._nodes, (node.name for node in nodes))
                self._nodes = {node.name: node for node in nodes}
                self._note_listed(NODES)
            case Changed(node, deleted):
                self._changed.add(node.name)
                self._nodes[node.name] = node
                if deleted:
                    del self._nodes[node.name]

    def _on_pod(self, event: Listed[NodePod] | Changed[NodePod] | ClusterError) -> None:
        """Apply an event about pods.

        A pod that ends leaves the selection, which the API server reports as a deletion.
        """
        match event:
            case ClusterError():
                self._failures[PODS] = event
            case Listed(pods):
                self._changed.update(self._pods)
                self._pods.clear()
                for pod in pods:
                    self._on_pod(Changed(pod, deleted=False))
                self._note_listed(PODS)
            case Changed(pod, deleted):
                self._changed.add(pod.node)
                self._pods[pod.node][pod.uid] = pod
                if deleted:
                    del self._pods[pod.node][pod.uid]
                if not self._pods[pod.node]:
                    del self._pods[pod.node]

    def _note_listed(self, kind: str) -> None:
        self._listed.add(kind)
        self._failures.pop(kind, None)
