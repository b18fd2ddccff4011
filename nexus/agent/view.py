"""The node, its pods and its NodeResourceTopology, as the API server has them."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from msgspec import Struct

from nexus.kube.cluster import Cluster, ClusterError, Object
from nexus.kube.informer import Changed, Listed, follow
from nexus.placement.amounts import Amounts, amounts_of, pod_requests
from nexus.placement.cpusets import TOPOLOGIES_PATH, CpuSet, pinned_by_koordinator
from nexus.placement.pinning import kubelet_uid
from nexus.templates.jobs.labels import INSTALLATION
from nexus.templates.tiers import QOS_LABEL, tier_of_pod

T = TypeVar("T")

MANAGED_BY = "app.kubernetes.io/managed-by"
_ONLY_KOORDLET_WRITES = "node.koordinator.sh/cpu-basic-info"


class Container(Struct, frozen=True):
    name: str
    id: str  # The id starts with its runtime, and is empty until the kubelet reports it.
    requests: Amounts
    limits: Amounts


class Pod(Struct, frozen=True):
    uid: str  # This is the UID by which the kubelet knows the pod.
    namespace: str
    name: str
    tier: str = "prod"
    qos: str | None = None
    requests: Amounts = {}
    containers: tuple[Container, ...] = ()  # Init containers are included, since a sidecar may be one.
    is_live: bool = True
    is_ours: bool = False
    is_koordlet: bool = False
    koordinator_pins: CpuSet = frozenset()


class Machine(Struct, frozen=True):
    """What the agent needs of the Node object."""

    uid: str
    capacity: Amounts
    allocatable: Amounts
    annotations: Mapping[str, str] = {}


def read_pod(pod: Object) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    labels = metadata.get("labels") or {}
    statuses = *status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())
    ids = {each["name"]: each.get("containerID", "") for each in statuses}
    return Pod(
        kubelet_uid(pod),
        metadata["namespace"],
        metadata["name"],
        tier_of_pod(labels, spec.get("priority")),
        labels.get(QOS_LABEL),
        pod_requests(spec, status=status),
        tuple(
            Container(
                each["name"],
                ids.get(each["name"], ""),
                amounts_of(stated.get("requests")),
                amounts_of(stated.get("limits")),
            )
            for each in (*spec.get("initContainers", ()), *spec["containers"])
            for stated in [each.get("resources") or {}]
        ),
        is_live=status.get("phase") not in ("Succeeded", "Failed"),
        is_ours=INSTALLATION in labels,
        is_koordlet=labels.get("koord-app") == "koordlet"
        and any(owner.get("kind") == "DaemonSet" for owner in metadata.get("ownerReferences") or ()),
        koordinator_pins=pinned_by_koordinator(metadata.get("annotations") or {}),
    )


def _read_machine(node: Object) -> Machine:
    metadata, status = node["metadata"], node.get("status") or {}
    sizes = amounts_of(status.get("capacity")), amounts_of(status.get("allocatable"))
    return Machine(metadata["uid"], *sizes, metadata.get("annotations") or {})


class Informer(Generic[T]):
    def __init__(self, kind: str) -> None:
        # The mapping is replaced and never changed, so any thread may read it.
        self.items: Mapping[str, T] = {}
        self.problem: str | None = f"{kind} have yet to be listed"
        self.has_answered = False
        self._kind = kind

    def current(self) -> list[T]:
        if self.problem:
            raise ClusterError(self.problem)
        return list(self.items.values())

    def apply(self, event: Listed[tuple[str, T]] | Changed[tuple[str, T]] | ClusterError) -> None:
        match event:
            case ClusterError():
                self.problem = f"cannot follow {self._kind}: {event}"
            case Listed(items):
                self.items, self.problem = dict(items), None
            case Changed((uid, item), deleted):
                others = {key: each for key, each in self.items.items() if key != uid}
                self.items = others if deleted else others | {uid: item}
        self.has_answered = True


class View:
    def __init__(self, cluster: Cluster, node: str, stop: threading.Event) -> None:
        self.name = node
        self.news = threading.Condition()
        self.pods: Informer[Pod] = Informer("pods")
        self.nodes: Informer[Machine] = Informer("nodes")
        self.topologies: Informer[Object] = Informer("noderesourcetopologies")

        def start(informer: Informer[Any], path: str, field: str, read: Callable[[Object], object]) -> None:
            selector = {"fieldSelector": f"{field}={node}"}
            arguments = (
                cluster,
                stop,
                self.news,
                path,
                selector,
                lambda each: (each["metadata"]["uid"], read(each)),
                informer.apply,
            )
            threading.Thread(target=follow, args=arguments, name="watch", daemon=True).start()

        start(self.pods, "/api/v1/pods", "spec.nodeName", read_pod)
        start(self.nodes, "/api/v1/nodes", "metadata.name", _read_machine)
        start(self.topologies, TOPOLOGIES_PATH, "metadata.name", lambda each: each["metadata"])

    @property
    def is_settled(self) -> bool:
        """Return whether every watch has answered. Until then, Koordinator may be on the node unseen."""
        return self.pods.has_answered and self.nodes.has_answered and self.topologies.has_answered

    def machine(self) -> Machine:
        if not (found := self.nodes.current()):
            raise ClusterError(f"there is no node {self.name}")
        return found[0]

    def sign_of_koordinator(self) -> str | None:
        for metadata in self.topologies.items.values():
            is_marked = (metadata.get("labels") or {}).get(MANAGED_BY) == "Koordinator"
            if is_marked or _ONLY_KOORDLET_WRITES in (metadata.get("annotations") or {}):
                return "it has written the node's NodeResourceTopology"
        return next(
            (
                f"pod {pod.name} is here"
                for pod in self.pods.items.values()
                if pod.is_koordlet and pod.is_live
            ),
            None,
        )
