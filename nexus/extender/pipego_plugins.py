"""pipego's plugins.

Its filters are made for a fallback chain, so a filter with nothing to go by passes no node.
"""

from collections.abc import Callable, Sequence

from msgspec import structs

from nexus.placement import Demand, Filter, Node, Scorer, ShardFacts, filters, scorers
from nexus.placement.amounts import CPU, MEMORY, STORAGE, UNSTATED

RESOURCES = {CPU: "cpu", MEMORY: "memory", STORAGE: "storage"}


class _Reworded:
    def __init__(self, ours: Filter, reason: str, needs: Callable[[Demand], object] = lambda _: True) -> None:
        self._ours, self._reason, self._needs = ours, reason, needs

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[str | None]:
        if not self._needs(demand):
            return [self._reason] * len(nodes)
        return [
            each and self._reason for each in self._ours.filter(demand, shard, nodes) or [None] * len(nodes)
        ]


class _ResourcesFit:
    """pipego's resource filter. Unlike ours, it also checks a resource of which the task asks for none."""

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[str | None]:
        return [
            f"node(s) didn't fit the resources: {faults}" if (faults := self._faults(demand, node)) else None
            for node in nodes
        ]

    def _faults(self, demand: Demand, node: Node) -> str:
        if max(demand.requests.values()) <= 0:
            return "invalid resource"
        return ", ".join(
            f"insufficient {word}"
            for name, word in RESOURCES.items()
            if demand.requests[name] > node.free(name)
        )


class _WithLeastRequests:
    reads = ("requests",)

    def __init__(self, ours: Scorer) -> None:
        self._ours = ours

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Sequence[float] | None:
        requests = {name: demand.requests.get(name) or UNSTATED.get(name, 0) for name in RESOURCES}
        return self._ours.score(structs.replace(demand, requests=requests), shard, nodes)


class InRange:
    """Wraps a scorer, and leaves out any score that is not from 0 to 100."""

    def __init__(self, scorer: Scorer) -> None:
        self.reads = getattr(scorer, "reads", None)
        self._scorer = scorer

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[float] | None:
        scores = self._scorer.score(demand, shard, nodes)
        return None if scores is None else [each if 0 <= each <= 100 else 0 for each in scores]


FILTERS: dict[str, Filter] = {
    "NodeName": _Reworded(
        filters.NodeName(), "node(s) didn't match the requested node name", lambda demand: demand.node_name
    ),
    "NodeAffinity": _Reworded(
        filters.NodeAffinity(),
        "node(s) didn't match Task's node affinity/selector",
        lambda demand: demand.affinity.required,
    ),
    "NodeResourcesFit": _ResourcesFit(),
    "NodeUnschedulable": _Reworded(filters.NodeUnschedulable(), "node(s) were unschedulable"),
}
SCORERS: dict[str, Scorer] = {
    "NodeResourcesFit": InRange(_WithLeastRequests(scorers.LeastAllocated(dict.fromkeys(RESOURCES, 1)))),
    "NodeResourcesBalancedAllocation": InRange(
        _WithLeastRequests(scorers.Balanced(dict.fromkeys(RESOURCES, 1)))
    ),
}
