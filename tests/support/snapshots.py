"""Snapshots for the pure rules, written briefly."""

from collections import Counter

from nexus.admission.capacity import ShardLoad, ShardTerms
from nexus.admission.decide import Round
from nexus.admission.lanes import Lane, Waiting
from nexus.admission.queues import QueueLoad
from nexus.admission.shares import Deficits
from nexus.admission.snapshot import FleetSnapshot
from nexus.placement import Demand, Node
from nexus.placement.amounts import total
from nexus.placement.defaults import DEFAULT_POLICY
from nexus.placement.engine import Engine

GPU = "nvidia.com/gpu"
NOW = 10_000
PATIENCE = 300


def amounts(cpus=0, memory=0, gpus=0, pods=0):
    return {
        name: amount
        for name, amount in {"cpu": cpus * 1000, "memory": memory, GPU: gpus, "pods": pods}.items()
        if amount
    }


def demand(cpus=1, memory=0, gpus=0, **fields):
    return Demand(amounts(cpus, memory, gpus, pods=1), **fields)


def node(name="n", cpus=8, memory=0, gpus=0, ours=0, others=0, **fields):
    """`ours` is the number of CPUs that runs use, and `others` the number that other pods use."""
    return Node(
        name, amounts(cpus, memory, gpus, 1000), amounts(ours + others), held_by_runs=amounts(ours), **fields
    )


def lane(shape="small", depth=0, shards=(), queue="default"):
    return Lane(queue, shape, depth, shards)


def waiting(*seqs, priority=0, waited=0, asks=None):
    return [Waiting(seq, priority, NOW - waited, asks or demand()) for seq in seqs]


def shard(name, limit=100, **fields):
    return ShardLoad(ShardTerms(name, limit), **fields)


def local(limit, held=0, lenders=()):
    return ShardLoad(
        ShardTerms("local", limit, is_local=True), held=Counter(small=held), lenders=list(lenders)
    )


def snapshot(*loads, nodes=None, queues=(), policy=DEFAULT_POLICY):
    """`nodes` maps a shard's name to its nodes."""
    engine, nodes = Engine(policy), nodes or {}
    for load in loads:
        engine.show(load.facts, nodes.get(load.terms.name), (), NOW)
    capacity = total(each.allocatable for of_shard in nodes.values() for each in of_shard)
    capacity["pods"] += sum(load.terms.limit for load in loads if load.terms.name not in nodes)
    by_name = {queue.name: queue for queue in (QueueLoad("default"), *queues)}
    return FleetSnapshot(NOW, list(loads), by_name, engine, capacity)


def decide(heads, given, deficits=None):
    this_round = Round(given, deficits or Deficits(), PATIENCE)
    assignments = list(this_round.admit(heads))
    given.reservations = this_round.close()
    return assignments


def started(heads, given):
    return [assignment.run_seq for assignment in decide(heads, given)]


def placed(heads, given):
    return {assignment.run_seq: assignment.shard for assignment in decide(heads, given)}
