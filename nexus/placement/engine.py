"""The engine: it is shown each shard's nodes, appraises them for a demand, and is told what was placed."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import structs

from nexus.placement.facts import ANY_NODE, Demand, Node, ShardFacts
from nexus.placement.filters import fitting
from nexus.placement.plugins import PluginFailed, Policy
from nexus.placement.score_cache import ScoreCache, ShardScore
from nexus.runs.placements import NodeVerdict

FETCH_SECONDS = 10
# Sheets are kept for the latest demands, at some 50 bytes for each node.
MAX_DEMANDS = 1024
MAX_REMEMBERED_NODES = 400_000

# A run that has been sent to a shard and is not yet on a node, with the node that was meant for it.
Unbound = tuple[Demand, str | None]


class _Shard:
    def __init__(self, facts: ShardFacts) -> None:
        self.facts = facts
        self.nodes: tuple[Node, ...] = ()
        self.positions: dict[str, int] = {}
        self.vacated: tuple[Node, ...] = ()
        self.is_vacated_current = False
        self.fetched: dict[str, dict[str, Any]] = {}
        self.answers: dict[int, dict[str, Mapping[str, Any]]] = {}  # By fetcher, then by node.
        self.fetched_at = -math.inf


class Engine:
    """For one thread at a time."""

    def __init__(self, policy: Policy, remembered_nodes: int = MAX_REMEMBERED_NODES) -> None:
        self._remembered_nodes = remembered_nodes
        self.policy = policy
        self._reads = policy.reads
        self._filtering = Policy(policy.filters)
        self._shards: dict[str, _Shard] = {}
        self._caches: OrderedDict[bytes, dict[str, ScoreCache]] = OrderedDict()
        self.now = 0.0

    def show(
        self, facts: ShardFacts, nodes: Sequence[Node] | None, unbound: Iterable[Unbound], now: float
    ) -> None:
        """Replaces all that was known or assumed of the shard. `nodes` is None if they cannot be listed."""
        self.now = now
        shard = self._shards.setdefault(facts.name, _Shard(facts))
        # A cluster without any node is of use only if it scales up from zero.
        may_have_more = not nodes or facts.name in self.policy.autoscaled
        current = self._with_facts(shard, [*(nodes or ()), *[ANY_NODE] * may_have_more])
        shard.facts, shard.is_vacated_current = facts, False
        shard.positions = {node.name: position for position, node in enumerate(current)}
        if nodes:
            _assume_unbound(facts, current, shard.positions, unbound)
        shard.nodes = _reusing(shard.nodes, current)

    def score_shards(self, demand: Demand, shards: Iterable[str]) -> list[ShardScore]:
        caches, peaks = self._current_caches(demand, shards)
        return [cache.score_shards(peaks) for cache in caches]

    def examine(self, demand: Demand, shards: Sequence[str]) -> dict[str, list[NodeVerdict]]:
        """What `appraise` sums up, node by node."""
        caches, peaks = self._current_caches(demand, shards)
        return {name: cache.verdicts(peaks) for name, cache in zip(shards, caches, strict=True)}

    def node(self, shard_name: str, node_name: str) -> Node:
        shard = self._shards[shard_name]
        return shard.nodes[shard.positions[node_name]]

    def update(self, shard_name: str, node: Node) -> None:
        """Replaces the node of that name until the shard is shown again."""
        shard = self._shards[shard_name]
        nodes = list(shard.nodes)
        nodes[shard.positions[node.name]] = node
        shard.nodes = tuple(nodes)

    def assume(self, demand: Demand, shard_name: str, node_name: str) -> None:
        """Count a run on the node until the shard is shown again."""
        if (node := self.node(shard_name, node_name)).is_real:
            self.update(shard_name, node.with_run(demand))

    def fits_once_vacated(self, demand: Demand, shard_name: str) -> list[Node]:
        """The nodes, as they are now, that would pass every filter if none of our runs were there."""
        shard, by_shard, key = self._shards[shard_name], self._caches_for(demand), f"{shard_name} vacated"
        if not shard.is_vacated_current:
            vacated = [node.without_runs() if node.held_by_runs else node for node in shard.nodes]
            shard.vacated, shard.is_vacated_current = _reusing(shard.vacated, vacated), True
        if key not in by_shard:
            by_shard[key] = ScoreCache(self._filtering, demand)
        by_shard[key].bring_up_to(shard.facts, shard.vacated, self.now)
        return [shard.nodes[index] for index in by_shard[key].passing()]

    def _current_caches(
        self, demand: Demand, shards: Iterable[str]
    ) -> tuple[list[ScoreCache], tuple[float, ...]]:
        """With each scorer's highest count on any of them."""
        by_shard, caches = self._caches_for(demand), []
        for name in shards:
            if (cache := by_shard.get(name)) is None:
                cache = by_shard[name] = ScoreCache(self.policy, demand)
            shard = self._shards[name]
            cache.bring_up_to(shard.facts, shard.nodes, self.now)
            caches.append(cache)
        return caches, tuple(map(max, zip(*(cache.peaks for cache in caches), strict=True)))

    def _caches_for(self, demand: Demand) -> dict[str, ScoreCache]:
        key = msgspec.json.encode(
            demand if self._reads is None else [getattr(demand, name) for name in self._reads]
        )
        if key in self._caches:
            self._caches.move_to_end(key)
        else:
            nodes = sum(len(shard.nodes) + 20 for shard in self._shards.values())  # A sheet has its own cost.
            while self._caches and len(self._caches) >= min(
                MAX_DEMANDS, self._remembered_nodes // (nodes or 1)
            ):
                self._caches.popitem(last=False)
            self._caches[key] = {}
        return self._caches[key]

    def _with_facts(self, shard: _Shard, nodes: list[Node]) -> list[Node]:
        if not self.policy.fetchers:
            return nodes
        if self.now >= shard.fetched_at + FETCH_SECONDS or any(
            node.name not in shard.fetched for node in nodes
        ):
            shard.fetched, shard.fetched_at = {node.name: {} for node in nodes}, self.now
            for position, each in enumerate(self.policy.fetchers):
                with suppress(PluginFailed):  # Then what it said last stands.
                    answers = each.plugin.fetch(shard.facts, nodes) or ()
                    shard.answers[position] = dict(zip(shard.fetched, answers, strict=False))
                for name, facts in shard.fetched.items():
                    facts.update(shard.answers.get(position, {}).get(name, {}))
        return [structs.replace(node, facts={**node.facts, **shard.fetched[node.name]}) for node in nodes]


def examine_once(
    policy: Policy, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]
) -> list[NodeVerdict]:
    """For a question that brings its own nodes. Nothing is fetched or kept, so any thread may ask."""
    cache = ScoreCache(policy, demand)
    cache.bring_up_to(shard, tuple(nodes), 0)
    return cache.verdicts(cache.peaks)


def _reusing(before: tuple[Node, ...], now: Sequence[Node]) -> tuple[Node, ...]:
    """Sheets tell a change by identity, so what is equal stays the same object."""
    if len(before) == len(now):
        now = [old if old is new or old == new else new for old, new in zip(before, now, strict=True)]
    return before if tuple(now) == before else tuple(now)


def _assume_unbound(
    shard: ShardFacts, nodes: list[Node], positions: Mapping[str, int], unbound: Iterable[Unbound]
) -> None:
    """The cluster's scheduler may have given a run's node to another. It then counts on any other."""
    displaced = []
    for demand, meant in unbound:
        node = nodes[positions[meant]] if meant in positions and meant else None
        if node and node.is_real and all(node.free(name) >= asked for name, asked in demand.requests.items()):
            nodes[positions[node.name]] = node.with_run(demand)
        else:
            displaced.append(demand)
    hopeless: list[Demand] = []
    for demand in displaced:
        if demand not in hopeless and (found := fitting(demand, shard, nodes)) and found[0].is_real:
            nodes[positions[found[0].name]] = found[0].with_run(demand)
        elif demand not in hopeless:
            hopeless.append(demand)
