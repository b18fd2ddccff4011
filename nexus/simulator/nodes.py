"""The simulated nodes, as the policy sees them and as each cluster's own scheduler does."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import structs

from nexus.admission.capacity import ShardLoad
from nexus.placement import Demand, Node
from nexus.placement.amounts import PODS, Amounts, total
from nexus.placement.constraints import Preferred, Requirement, Term
from nexus.placement.defaults import DEFAULT_POLICY
from nexus.placement.engine import Engine
from nexus.placement.plugins import Policy
from nexus.simulator.fleet import Fleet
from nexus.simulator.timeline import SLOTS


class _Unassuming(Engine):
    """An engine that assumes no node for a run.

    The replay counts a run on the node where it really lands, before the next is decided.
    """

    def assume(self, demand: Demand, shard_name: str, node_name: str) -> None:
        pass


class Nodes:
    def __init__(self, fleet: Fleet, seed: int, policy: Policy, for_reasons: Policy | None) -> None:
        self.engine, self.kube_scheduler = _Unassuming(policy), Engine(DEFAULT_POLICY)
        self.for_reasons = Engine(for_reasons) if for_reasons else self.engine
        self.sizes: list[Amounts] = []
        self.usable: Counter[str] = Counter()
        self._engines = {self.engine, self.kube_scheduler, self.for_reasons}
        for shard in fleet.shards:
            nodes = shard.all_nodes()
            random.Random(seed).shuffle(nodes)
            for engine in self._engines:
                engine.show(ShardLoad(shard.terms).facts, nodes, (), 0)
            self.sizes.append(
                total(node.allocatable for node in nodes) if nodes else {PODS: shard.terms.limit}
            )
            self.usable += total([*_left_by_others(nodes), {SLOTS: shard.slots or 0}])

    def set_clock(self, now: float) -> None:
        for engine in self._engines:
            engine.now = now

    def bind(self, demand: Demand, shard: str, avoided: Sequence[str], *, is_extender: bool) -> str | None:
        """Choose the run's node.

        An extender outweighs kube-scheduler's own scores, which then settle its ties.
        """
        if avoided:
            preference = Preferred(
                100, Term(match_fields=(Requirement("metadata.name", "NotIn", tuple(avoided)),))
            )
            affinity = structs.replace(demand.affinity, preferred=(*demand.affinity.preferred, preference))
            demand = structs.replace(demand, affinity=affinity)
        if not is_extender:
            return self.kube_scheduler.score_shards(demand, [shard])[0].best
        ours, its_own = (
            engine.examine(demand, [shard])[shard] for engine in (self.engine, self.kube_scheduler)
        )
        passing = (pair for pair in zip(ours, its_own, strict=False) if not pair[0].rejection)
        best = max(passing, key=lambda pair: (pair[0].total, pair[1].total), default=None)
        return best[0].name if best else None

    def occupy(self, shard: str, name: str, demand: Demand, *, is_leaving: bool) -> None:
        for engine in self._engines:
            node = engine.node(shard, name)
            engine.update(shard, node.without_run(demand) if is_leaving else node.with_run(demand))


def _left_by_others(nodes: Sequence[Node]) -> Iterable[Amounts]:
    return (
        {name: max(0, node.free(name)) for name in node.allocatable}
        for node in nodes
        if not node.unschedulable
    )
