"""The scorers that come with Nexus. The first five have kube-scheduler's formulas, rounding included."""

import math
from collections.abc import Iterator, Mapping, Sequence

from nexus.placement.amounts import CPU, MEMORY
from nexus.placement.facts import Demand, Node, ShardFacts
from nexus.placement.plugins import Scale
from nexus.templates.resources import is_resource

Scores = Sequence[int] | None


class Allocation:
    """A scorer of how full a node would be. `NodeTable` restates each subclass's formula for columns."""

    reads = ("requests",)

    def __init__(self, resources: Mapping[str, int] | None = None) -> None:
        """`resources` maps each resource that counts to its weight."""
        self._weights = _whole_numbers("resources", resources or {CPU: 1, MEMORY: 1}, lowest=1)
        for name in self._weights:
            if not is_resource(name):
                raise ValueError(f"`{name}` is not a resource such as cpu, memory or nvidia.com/gpu")

    def asked(self, demand: Demand) -> Iterator[tuple[str, int, int]]:
        """Each resource that counts, its request and its weight. An extended one counts if requested."""
        for name, weight in self._weights.items():
            if "/" not in name or demand.requests.get(name):
                yield name, demand.requests.get(name, 0), weight

    def _weighted_mean(self, demand: Demand, nodes: Sequence[Node], *, of_free: bool) -> Scores:
        padding = demand.padding
        asked = [(name, amount + padding.get(name, 0), weight) for name, amount, weight in self.asked(demand)]
        scores = []
        for node in nodes:
            points = weights = 0
            for name, amount, weight in asked:
                if allocatable := node.allocatable.get(name):
                    used = node.requested.get(name, 0) + node.padding.get(name, 0) + amount
                    used = allocatable if used > allocatable else used
                    points += (allocatable - used if of_free else used) * 100 // allocatable * weight
                    weights += weight
            scores.append(points // weights if weights else 0)
        return scores


class LeastAllocated(Allocation):
    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Scores:
        return self._weighted_mean(demand, nodes, of_free=True)


class MostAllocated(Allocation):
    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Scores:
        return self._weighted_mean(demand, nodes, of_free=False)


class Balanced(Allocation):
    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[int]:
        asked, scores = list(self.asked(demand)), []
        for node in nodes:
            fractions = []
            for name, amount, _ in asked:
                if allocatable := node.allocatable.get(name):
                    used = node.requested.get(name, 0) + amount
                    fractions.append(used / allocatable if used < allocatable else 1.0)
            spread = abs(fractions[0] - fractions[1]) / 2 if len(fractions) == 2 else _deviation(fractions)
            scores.append(int((1 - spread) * 100))
        return scores


class PreferredAffinity:
    reads = ("affinity",)
    scale: Scale = "most"

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Scores:
        if not (terms := demand.affinity.preferred):
            return None
        return [
            sum(
                term.weight
                for term in terms
                if node.is_real and term.preference.matches(node.name, node.labels)
            )
            for node in nodes
        ]


class FewestTaints:
    reads = ("tolerations",)
    scale: Scale = "fewest"

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Scores:
        return [
            sum(each.effect == "PreferNoSchedule" and not demand.tolerates(each) for each in node.taints)
            if node.taints
            else 0
            for node in nodes
        ]


class NearParent:
    reads = ("parent_shard",)

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Scores:
        return [100] * len(nodes) if shard.name == demand.parent_shard else None


class ShardPreference:
    reads = ()

    def __init__(self, shards: Mapping[str, int]) -> None:
        """`shards` maps each shard to its score. A shard that is left out gets 0."""
        self._scores = _whole_numbers("shards", shards, lowest=0)

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Scores:
        return [self._scores[shard.name]] * len(nodes) if shard.name in self._scores else None


def _deviation(values: Sequence[float]) -> float:
    if len(values) < 2:
        return 0
    mean = sum(values) / len(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / len(values))


def _whole_numbers(argument: str, given: object, lowest: int) -> dict[str, int]:
    if not isinstance(given, Mapping) or any(
        type(value) is not int or not lowest <= value <= 100 for value in given.values()
    ):
        raise ValueError(f"`{argument}` must map names to whole numbers from {lowest} to 100")
    return {str(name): value for name, value in given.items()}
