"""Reads the situation: the shards, their nodes and the queues, as the dispatcher and `why` both need them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from nexus.admission.capacity import NodeCache, ShardLoad
from nexus.admission.lanes import Lane
from nexus.admission.queues import QueueLoad
from nexus.admission.snapshot import FleetSnapshot, Reservations, capacity_of
from nexus.placement import Node
from nexus.placement.amounts import PODS, Amounts, total
from nexus.placement.engine import Engine, Unbound
from nexus.runtime.context import Context
from nexus.runtime.readiness import needs_of_lanes, note_missing_dependencies
from nexus.store.database import Transaction
from nexus.store.queries.fleet import nodes, queues
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.transitions import placed


@dataclass
class _View:
    node_cache: NodeCache
    by_name: dict[str, Node] = field(default_factory=dict)
    nodes: Sequence[Node] = ()
    allocatable: Amounts = field(default_factory=dict)
    jobs: frozenset[str] = frozenset()


class SnapshotReader:
    """It reads only the nodes that have changed. It and its situations are for one thread at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._engine = Engine(context.placement.policy)
        self._views: dict[str, _View] = {}

    def snapshot(self, lanes: Collection[Lane]) -> FleetSnapshot:
        """It has what runs in those lanes depend on."""
        context = self._context
        loads, by_queue, reservations = context.database.read(
            _read, any(lane.depth for lane in lanes), context.periods.move_after
        )
        note_missing_dependencies(context, loads, needs_of_lanes(context, lanes))
        if (policy := context.placement.policy) is not self._engine.policy:
            self._engine = Engine(policy)
        self._views = {
            load.terms.name: self._view_of(load.terms.name, load.node_cache)
            for load in loads
            if load.node_cache and load.node_cache.id
        }
        now, unbound = context.database.clock(), self._unbound()
        for load in loads:
            view = self._views.get(load.terms.name)
            self._engine.show(load.facts, view.nodes if view else None, unbound[load.terms.name], now)
        capacity = capacity_of((self._size_of(load) for load in loads if not load.problem), by_queue.values())
        return FleetSnapshot(now, loads, by_queue, self._engine, capacity, reservations)

    def _view_of(self, shard: str, node_cache: NodeCache) -> _View:
        known = self._views.get(shard)
        if known is None or known.node_cache.id != node_cache.id:
            known = _View(NodeCache())
        if known.node_cache == node_cache:
            return known
        changed = self._context.database.read(nodes.changed_since, shard, known.node_cache.revision)
        by_name = known.by_name | {node.name: node for node in changed}
        is_resized = any(
            node.allocatable != known.by_name.get(node.name, Node("")).allocatable for node in changed
        )
        return _View(
            node_cache,
            by_name,
            list(by_name.values()),
            total(node.allocatable for node in by_name.values()) if is_resized else known.allocatable,
            frozenset(job for node in by_name.values() for job in node.jobs),
        )

    def _unbound(self) -> dict[str, list[Unbound]]:
        context, by_shard = self._context, defaultdict(list)
        if with_nodes := [name for name, view in self._views.items() if view.nodes]:
            for each in context.database.read(placed.unbound, with_nodes):
                is_bound = each.job_name in self._views[each.shard].jobs
                if not is_bound and context.is_readable(each.configuration_id, each.queue):
                    demand = context.demand(each.configuration_id, each.queue, None)
                    by_shard[each.shard].append((demand.forms[each.constraints.has_fallen_back], each.node))
        return by_shard

    def _size_of(self, load: ShardLoad) -> Amounts:
        view = self._views.get(load.terms.name)
        return view.allocatable if view and view.nodes else {PODS: load.terms.limit}


def _read(
    tx: Transaction, has_children: bool, patience: float
) -> tuple[list[ShardLoad], dict[str, QueueLoad], Reservations]:
    loads = shard_queries.loads(tx, patience)
    by_queue = queues.loads(tx, loads)
    if has_children:
        queues.note_lenders(tx, loads, by_queue)
    return loads, by_queue, queues.reserved(tx)
