"""Answers one request of pipego's. Nothing is kept between requests, so any number may come at once."""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, structs

from nexus.extender.config import Chain
from nexus.extender.messages import ServerReply, ServerRequest
from nexus.placement import Node, ShardFacts
from nexus.placement.engine import examine_once
from nexus.placement.plugins import PluginFailed, Policy
from nexus.runs.text.placements import NodeVerdict

_SHARD = ShardFacts("pipego")


class Decision(Struct):
    reply: ServerReply
    rounds: list[list[NodeVerdict]] = []  # There is one round for each filter of a chain that was tried.


class _Figures(Struct):
    allocatable: dict[str, int]
    requested: dict[str, int] = {}


def decide(policy: Policy, request: ServerRequest) -> Decision:
    is_chain = isinstance(policy, Chain)
    if request.kind != "scheduler":
        return _failure("invalid kind")
    if not request.spec.nodes:
        return _failure("invalid nodes")
    if is_chain and len(policy.fetchers) > 1:
        return _failure("failed to fetch")
    if is_chain and not policy.scorers:
        return _failure("failed to score")
    nodes = _fetched(policy, [node.as_node() for node in request.spec.nodes])
    demand, rounds = request.spec.task.as_demand(), []
    links = [(each,) for each in policy.filters] if is_chain and policy.filters else [policy.filters]
    for filters in links:
        rounds.append(examine_once(Policy(filters, policy.scorers), demand, _SHARD, nodes))
        if candidates := [each for each in rounds[-1] if not each.rejection]:
            highest = max(each.total for each in candidates)
            winner = random.choice([each for each in candidates if each.total == highest])
            # Only the winner needs a name, because pipego answers a request in which another node has none.
            index = rounds[-1].index(winner)
            error = "" if winner.name else f"invalid nodes: spec.nodes[{index}] has no name"
            return Decision(ServerReply(name=winner.name, error=error), rounds)
    return Decision(ServerReply(error="failed to select"), rounds)


def _failure(error: str) -> Decision:
    return Decision(ServerReply(error=error))


def _fetched(policy: Policy, nodes: Sequence[Node]) -> Sequence[Node]:
    for each in policy.fetchers:
        with suppress(PluginFailed):
            if answers := each.plugin.fetch(_SHARD, nodes):
                nodes = list(map(_with_facts, nodes, answers))
    return nodes


def _with_facts(node: Node, facts: Mapping[str, Any]) -> Node:
    node = structs.replace(node, facts={**node.facts, **facts})
    with suppress(msgspec.ValidationError):  # If they do not convert, they are facts of some other kind.
        figures = msgspec.convert(facts, _Figures)
        if any(amount > 0 for each in (figures.allocatable, figures.requested) for amount in each.values()):
            return structs.replace(node, allocatable=figures.allocatable, requested=figures.requested)
    return node
