"""Metrics that are read when Prometheus asks for them."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nexus import __version__
from nexus.admission.pools import RunnerState
from nexus.errors import Unavailable
from nexus.placement.amounts import CPU, PODS
from nexus.placement.tiers import tier_uses
from nexus.runs.stages import HOLDING_CAPACITY
from nexus.service.fleet import pools
from nexus.store.database import Database, Transaction
from nexus.store.queries import space, waiting
from nexus.store.queries.fleet import members, nodes, queues, sync_statuses
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.fleet.members import Role
from nexus.store.queries.work import gates
from nexus.sync.rules.statuses import State
from nexus.workers.health import Health

REUSE_SECONDS = 1


class InstallationGauges(Collector):
    """Gauges that are read from the database.

    Every server gives the same values, even when no worker is running.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._gauges: list[GaugeMetricFamily] = []
        self._read_at = -math.inf

    def collect(self) -> list[GaugeMetricFamily]:
        with self._lock:
            if time.monotonic() > self._read_at + REUSE_SECONDS:
                try:
                    found = self._database.read(lambda tx: list(_installation_gauges(tx)))
                except Unavailable:
                    found = []
                is_up = _gauge(
                    "nexus_database_up",
                    "Whether the database answers. If not, the others are absent.",
                    [],
                    {(): bool(found)},
                )
                self._gauges, self._read_at = [is_up, *found], time.monotonic()
            return self._gauges


class ProcessGauges(Collector):
    def __init__(self, role: Role, health: Callable[[], Health]) -> None:
        self._role = role
        self._health = health

    def collect(self) -> Iterator[GaugeMetricFamily]:
        health = self._health()
        yield _gauge("nexus_info", "Always 1.", ["role", "version"], {(self._role, __version__): 1})
        yield _gauge(
            "nexus_duties_stalled", "Controllers stuck for 2 minutes.", [], {(): len(health.stalled)}
        )
        yield _gauge(
            "nexus_duties_failing",
            "Controllers whose steps have all failed for 15 s.",
            [],
            {(): len(health.failing)},
        )
        yield _gauge(
            "nexus_rows_set_aside",
            "Runs, Jobs and other rows that a controller cannot handle, and skips.",
            [],
            {(): sum(health.set_aside.values())},
        )
        if health.hears_notifications is not None:
            yield _gauge(
                "nexus_redis_up",
                "On a worker, whether notifications arrive through Redis.",
                [],
                {(): health.hears_notifications},
            )


def _installation_gauges(tx: Transaction) -> Iterator[GaugeMetricFamily]:
    yield from _queue_gauges(tx)
    yield from _pool_gauges(tx)
    yield from _fleet_gauges(tx)
    yield from _node_gauges(tx)
    yield _gauge(
        "nexus_stored_bytes",
        "The size of the database, and of the large payloads and results in the object store.",
        ["store"],
        {(store,): size for store, size in space.used(tx)._asdict().items()},
    )


def _queue_gauges(tx: Transaction) -> Iterator[GaugeMetricFamily]:
    backlogs, gated = waiting.backlogs(tx), gates.counts_by_queue(tx)
    loads = {
        name: queue
        for name, queue in queues.loads(tx, shard_queries.loads(tx)).items()
        if not queue.is_retired or queue.used or name in backlogs or gated[name]
    }
    backlogs = dict.fromkeys(loads, waiting.Backlog(0, tx.now)) | backlogs
    yield _gauge(
        "nexus_queue_depth",
        "Runs that wait in the queue, for a shard or for a runner.",
        ["queue"],
        {(queue,): backlog.runs for queue, backlog in backlogs.items()},
    )
    yield _gauge(
        "nexus_queue_gated",
        "Runs that a dependency, a start time, a sweep's limit or a restore keeps out of the queue.",
        ["queue"],
        {(queue,): gated[queue] for queue in loads},
    )
    yield _gauge(
        "nexus_queue_oldest_seconds",
        "How long the queue's oldest run has waited.",
        ["queue"],
        {(queue,): max(0, tx.now - backlog.since) for queue, backlog in backlogs.items()},
    )
    yield _gauge(
        "nexus_queue_paused",
        "Whether it is paused.",
        ["queue"],
        {(name,): each.is_paused for name, each in loads.items()},
    )
    # A request may name any resource, so only those that a manifest names become labels.
    used = {name: {each: queue.used[each] for each in (PODS, *queue.limits)} for name, queue in loads.items()}
    limits = {name: queue.limits for name, queue in loads.items()}
    for gauge, meaning, amounts in (
        (
            "nexus_queue_used",
            "What its runs use of each quota: cores, bytes, or for `pods`, their number.",
            used,
        ),
        ("nexus_queue_limit", "Its quota, and its maxRunning as `pods`.", limits),
    ):
        values = {
            (name, resource): amount / 1000 if resource == CPU else amount
            for name, of_queue in amounts.items()
            for resource, amount in of_queue.items()
        }
        yield _gauge(gauge, meaning, ["queue", "resource"], values)


def _pool_gauges(tx: Transaction) -> Iterator[GaugeMetricFamily]:
    """Add up the pools of each algorithm and queue, since a pool's id changes with every edit."""
    runners, waiting_runs, failing = (
        Counter[tuple[str, ...]](),
        Counter[tuple[str, ...]](),
        Counter[tuple[str, ...]](),
    )
    for status in pools.statuses(tx):
        key = status.pool.algorithm, status.pool.lane.queue
        waiting_runs[key] += status.waiting
        failing[key] += bool(status.problem)
        for state in RunnerState:
            runners[*key, state] += sum(runner.state is state for runner in status.runners)
    labels = ["algorithm", "queue"]
    yield _gauge("nexus_pool_runners", "Runners, by their state.", [*labels, "state"], runners)
    yield _gauge("nexus_pool_waiting", "Runs that wait for a runner.", labels, waiting_runs)
    yield _gauge(
        "nexus_pools_failing", "Pools whose last runner ended before it took a run.", labels, failing
    )


def _fleet_gauges(tx: Transaction) -> Iterator[GaugeMetricFamily]:
    shards, items, cordons = shard_queries.statuses(tx), sync_statuses.counts(tx), shard_queries.cordoned(tx)
    roles = Counter(member.profile.role for member in members.living(tx))
    yield _gauge(
        "nexus_shard_cordoned",
        "Whether it is cordoned or being drained.",
        ["shard"],
        {(shard.terms.name,): shard.terms.name in cordons for shard in shards},
    )
    yield _gauge(
        "nexus_shard_up",
        "Whether a worker has the shard and can reach it.",
        ["shard"],
        {(shard.terms.name,): not shard.problem for shard in shards},
    )
    yield _gauge(
        "nexus_shard_refusing",
        "Whether the shard answers, but does not create our Jobs or their pods.",
        ["shard"],
        {(shard.terms.name,): bool(shard.refusal) for shard in shards},
    )
    yield _gauge(
        "nexus_shard_attempts",
        "Attempts on the shard that have not ended.",
        ["shard", "state"],
        {
            (shard.terms.name, state.lower()): shard.attempts[state]
            for shard in shards
            for state in HOLDING_CAPACITY
        },
    )
    yield _gauge(
        "nexus_sync_items",
        "Objects that the shard is to have. The states current and own are in order.",
        ["shard", "state"],
        {
            (shard.terms.name, state): items.get((shard.terms.name, state), 0)
            for shard in shards
            for state in State
            if shard.synced_at
        },
    )
    yield _gauge("nexus_processes", "Live processes.", ["role"], {(role,): roles[role] for role in Role})


def _node_gauges(tx: Transaction) -> Iterator[GaugeMetricFamily]:
    seen = {
        shard.terms.name: nodes.changed_since(tx, shard.terms.name, 0)
        for shard in shard_queries.loads(tx)
        if shard.node_cache and shard.node_cache.id
    }
    uses = [(shard, use) for shard, of_shard in seen.items() for use in tier_uses(of_shard)]
    for side, meaning in (
        ("allocatable", "its nodes offer"),
        ("requests", "pods request"),
        ("limits", "pods may use"),
    ):
        yield _gauge(
            f"nexus_tier_{side}",
            f"What {meaning} in the tier, in cores or bytes.",
            ["shard", "tier", "resource"],
            {
                (shard, use.tier, use.resource): getattr(use, side) / (1000 if use.resource == CPU else 1)
                for shard, use in uses
            },
        )
    yield _gauge(
        "nexus_shard_unusable_cpu_reports",
        "Nodes that get no pinned runs because the report on their CPUs cannot be read.",
        ["shard"],
        {(shard,): sum(bool(node.pinning_problem) for node in of_shard) for shard, of_shard in seen.items()},
    )


def _gauge(name: str, meaning: str, labels: Sequence[str], values: Mapping[Any, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(name, meaning, labels=labels)
    for label_values, value in values.items():
        gauge.add_metric([str(each) for each in label_values], value)
    return gauge
