"""Reads the fleet snapshot that the dispatcher decides by and `why` explains from.

Counting the live attempts takes time in proportion to their number. So a small fleet is counted for every
snapshot, and the snapshot of a large one is reused for up to a second. It is dropped early when a shard or
a queue changes or a run is cancelled, so that users see the effect of their own commands at once.

Reuse cannot exceed a limit. Only the dispatcher opens attempts, and a round adds its assignments to the
snapshot that it was given. A reused snapshot therefore errs only by counting attempts that have moved on.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from nexus.admission.capacity import NodeCache, ShardLoad
from nexus.admission.lanes import Lane
from nexus.admission.queues import QueueLoad
from nexus.admission.snapshot import FleetSnapshot, capacity_of
from nexus.placement import Node
from nexus.placement.amounts import PODS, Amounts, total
from nexus.placement.engine import Engine, Unbound
from nexus.runtime.context import Context
from nexus.runtime.readiness import needs_of_lanes, note_missing_dependencies
from nexus.store.database import Transaction
from nexus.store.queries.fleet import cancels, nodes, queues
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.work import moves

# Up to this many live attempts, counting them costs about as much as checking that a snapshot still holds.
ALWAYS_COUNTED = 128
# About ten times what it takes to count one attempt, so counting takes about a tenth of the time.
REUSE_SECONDS_PER_ATTEMPT = 50e-6
MAX_REUSE_SECONDS = 1

# The shards and the queues without their usage, and a count of recent cancels.
_Version = tuple[list[ShardLoad], dict[str, QueueLoad], int]


@dataclass
class _Reusable:
    snapshot: FleetSnapshot
    counted_at: float
    expires_at: float
    has_lenders: bool
    cancel_cursor: int
    version: _Version


@dataclass
class _View:
    """One shard's nodes, as of a revision of its node cache."""

    node_cache: NodeCache
    by_name: dict[str, Node] = field(default_factory=dict)
    nodes: Sequence[Node] = ()
    allocatable: Amounts = field(default_factory=dict)
    jobs: Counter[str] = field(default_factory=Counter)  # How many pods of each Job are on nodes.


class SnapshotReader:
    """A reader and its snapshots are for one thread at a time."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._engine = Engine(context.placement.policy)
        self._views: dict[str, _View] = {}
        self._live_attempts = 0
        self._reusable: _Reusable | None = None
        self.reused_until: float | None = None  # When the last snapshot expires. None if it was new.

    def snapshot(self, lanes: Collection[Lane], *, with_lenders: bool = False) -> FleetSnapshot:
        """The fleet, with what runs in those lanes depend on. It may be the same object as last time."""
        context = self._context
        with_lenders = with_lenders or any(lane.depth for lane in lanes)
        snapshot = self._reuse(with_lenders) or self._renew(with_lenders)
        snapshot.reservations = context.database.read(queues.reserved)
        note_missing_dependencies(context, snapshot.shards, needs_of_lanes(context, lanes))
        sizes = (self._size_of(load) for load in snapshot.shards if not load.problem)
        snapshot.capacity = capacity_of(sizes, snapshot.queues.values())
        return snapshot

    def _reuse(self, with_lenders: bool) -> FleetSnapshot | None:
        context, last, now = self._context, self._reusable, self._context.database.clock()
        if not (
            last
            and last.counted_at <= now < last.expires_at
            and (last.has_lenders or not with_lenders)
            and context.placement.policy is self._engine.policy
            and context.database.read(_version, last.cancel_cursor) == last.version
        ):
            return None
        last.snapshot.now = self._engine.now = now
        self.reused_until = last.expires_at
        return last.snapshot

    def _renew(self, with_lenders: bool) -> FleetSnapshot:
        self._reusable = self.reused_until = None
        if self._live_attempts <= ALWAYS_COUNTED:
            return self._count(with_lenders)
        # The version is read first, so that a change during the count makes the snapshot out of date.
        cursor = self._context.database.read(cancels.cursor)
        version = self._context.database.read(_version, cursor)
        snapshot = self._count(with_lenders)
        if self._live_attempts > ALWAYS_COUNTED:
            expires_at = snapshot.now + min(
                MAX_REUSE_SECONDS, self._live_attempts * REUSE_SECONDS_PER_ATTEMPT
            )
            self._reusable = _Reusable(snapshot, snapshot.now, expires_at, with_lenders, cursor, version)
        return snapshot

    def _count(self, with_lenders: bool) -> FleetSnapshot:
        """Count the live attempts, and show the engine each shard's nodes. Only changed nodes are read."""
        context, now = self._context, self._context.database.clock()
        loads, by_queue = context.database.read(_loads, with_lenders, context.periods.move_after)
        self._live_attempts = sum(queue.used[PODS] for queue in by_queue.values())
        if (policy := context.placement.policy) is not self._engine.policy:
            self._engine = Engine(policy)
        self._views = {
            load.terms.name: self._view_of(load.terms.name, load.node_cache)
            for load in loads
            if load.node_cache and load.node_cache.id
        }
        unbound = self._unbound()
        for load in loads:
            view = self._views.get(load.terms.name)
            self._engine.show(load.facts, view.nodes if view else None, unbound[load.terms.name], now)
        return FleetSnapshot(now, loads, by_queue, self._engine, {})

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
            Counter(job for node in by_name.values() for job in node.jobs),
        )

    def _unbound(self) -> dict[str, list[Unbound]]:
        context, by_shard = self._context, defaultdict[str, list[Unbound]](list)
        if with_nodes := [name for name, view in self._views.items() if view.nodes]:
            for each in context.database.read(moves.unbound, with_nodes):
                if context.is_readable(each.configuration_id, each.queue):
                    demand = context.demand(each.configuration_id, each.queue, None)
                    unbound = demand.pods - self._views[each.shard].jobs[each.job_name]
                    form = demand.forms[each.constraints.has_fallen_back]
                    by_shard[each.shard] += [(form, each.node)] * unbound
        return by_shard

    def _size_of(self, load: ShardLoad) -> Amounts:
        view = self._views.get(load.terms.name)
        return view.allocatable if view and view.nodes else {PODS: load.terms.limit}


def _loads(
    tx: Transaction, with_lenders: bool, patience: float
) -> tuple[list[ShardLoad], dict[str, QueueLoad]]:
    loads = shard_queries.loads(tx, patience)
    by_queue = queues.loads(tx, loads)
    if with_lenders:
        queues.note_lenders(tx, loads, by_queue)
    return loads, by_queue


def _version(tx: Transaction, cancel_cursor: int) -> _Version:
    loads = shard_queries.idle_loads(tx)
    for load in loads:
        # A busy cluster's revision rises with every pod, so changes to nodes wait for the next count.
        load.node_cache = load.node_cache and structs.replace(load.node_cache, revision=0)
    return loads, queues.idle_loads(tx), cancels.count_since(tx, cancel_cursor)
