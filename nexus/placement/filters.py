"""The filters that always apply. Those about nodes follow kube-scheduler's of the same names."""

from collections.abc import Iterator, Sequence

from nexus.placement.amounts import PODS, RECLAIMED_RESOURCES
from nexus.placement.facts import Demand, Node, ShardFacts, Taint
from nexus.placement.plugins import Filter
from nexus.templates.tiers import EXCLUSIVE_CPUS

Reasons = list[str | None] | None

INSUFFICIENT = "Insufficient "
TOO_MANY_PODS = "Too many pods"
NOT_IN_WORKGROUP = "the shard is not in the workgroup"

CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


class WorkgroupMembership:
    reads = ("shards",)

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Reasons:
        return None if shard.serves(demand.shards) else [NOT_IN_WORKGROUP] * len(nodes)


class ShardState:
    reads = ()

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Reasons:
        if shard.problem or shard.is_cordoned:
            return [f"the shard is {'unreachable' if shard.problem else 'cordoned'}"] * len(nodes)
        return None


class NodeUnschedulable:
    reads = ("tolerations",)

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Reasons:
        if demand.tolerates(CORDON):
            return None
        return ["marked unschedulable" if node.unschedulable else None for node in nodes]


class NodeName:
    reads = ("node_name",)

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Reasons:
        if not demand.node_name:
            return None
        reason = f"not named {demand.node_name}"
        return [reason if node.is_real and node.name != demand.node_name else None for node in nodes]


class TaintToleration:
    reads = ("tolerations",)

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Reasons:
        return [self._reason(demand, node) if node.taints else None for node in nodes]

    def _reason(self, demand: Demand, node: Node) -> str | None:
        for taint in node.taints:
            if taint.effect != "PreferNoSchedule" and not demand.tolerates(taint):
                return f"untolerated taint {taint}"
        return None


class NodeAffinity:
    reads = ("node_selector", "affinity")

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Reasons:
        if not (demand.node_selector or demand.affinity.required):
            return None
        reason = "not matched by its node affinity or selector"
        return [reason if node.is_real and not self._matches(demand, node) else None for node in nodes]

    def _matches(self, demand: Demand, node: Node) -> bool:
        required = demand.affinity.required
        return demand.node_selector.items() <= node.labels.items() and (
            not required or any(term.matches(node.name, node.labels) for term in required.node_selector_terms)
        )


class ExclusiveCpus:
    """Rejects nodes that cannot pin CPUs. `NodeResourcesFit` checks whether enough of them are free."""

    reads = ("requests",)

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Reasons:
        if shard.is_local or not (asked := demand.requests.get(EXCLUSIVE_CPUS)):
            return None
        return [self._reason(asked, node) for node in nodes]

    def _reason(self, asked: int, node: Node) -> str | None:
        if not node.is_real:
            return "CPUs are pinned only on nodes that we can see"
        if EXCLUSIVE_CPUS not in node.allocatable:
            return node.pinning_problem or "not reported to have the static CPU policy"
        return (
            f"pins only whole cores of {node.threads_per_core} CPUs"
            if asked % node.threads_per_core
            else None
        )


class NodeResourcesFit:
    reads = ("requests",)

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Reasons:
        reasons: list[str | None] = [None] * len(nodes)
        for name, asked, reason, must_be_seen in shortage_checks(demand):
            checks_unseen = must_be_seen and not shard.is_local
            for index, node in enumerate(nodes):
                if node.requested.get(name, 0) + asked > node.allocatable.get(name, 0) and (
                    node.is_real or checks_unseen
                ):
                    reasons[index] = reason
        return reasons


def shortage_checks(demand: Demand) -> Iterator[tuple[str, int, str, bool]]:
    """Each requested resource, its amount, the reason if a node lacks it, and whether it must be seen.

    Extended resources come last, so a node that lacks both a GPU and a CPU is said to lack the GPU.
    Reclaimed capacity must be seen on a real node, because no autoscaler adds a node to provide it.
    """
    for name in sorted(demand.requests, key=lambda name: "/" in name):
        if asked := demand.requests[name]:
            yield (
                name,
                asked,
                TOO_MANY_PODS if name == PODS else INSUFFICIENT + name,
                name in RECLAIMED_RESOURCES,
            )


OF_SHARDS: tuple[Filter, ...] = (WorkgroupMembership(), ShardState())
OF_NODES: tuple[Filter, ...] = (
    NodeUnschedulable(),
    NodeName(),
    TaintToleration(),
    NodeAffinity(),
    ExclusiveCpus(),
    NodeResourcesFit(),
)


def fitting(demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Sequence[Node]:
    """The nodes to which the cluster's own scheduler could bind the run."""
    for each in OF_NODES:
        if reasons := each.filter(demand, shard, nodes):
            nodes = [node for node, reason in zip(nodes, reasons, strict=True) if not reason]
    return nodes
