"""The node table gives the answers of a plain pass over all nodes, without making one for each size."""

import math
from random import Random
from unittest.mock import patch

import pytest
from msgspec import structs

from nexus.placement import Demand, Node, ShardFacts, Taint, engine, filters, scorers
from nexus.placement.amounts import RECLAIMED_RESOURCES
from nexus.placement.constraints import NodeAffinity, Preferred, Requirement, Term, Toleration
from nexus.placement.defaults import DEFAULT_POLICY, REQUIRED_FILTERS
from nexus.placement.plugins import Enabled, Policy
from nexus.templates.tiers import EXCLUSIVE_CPUS
from tests.support.snapshots import GPU, demand, node

RECLAIMED = min(RECLAIMED_RESOURCES)
TAINTS = [Taint("team", "NoSchedule"), Taint("spot", "PreferNoSchedule"), Taint("old", "PreferNoSchedule")]
WITH_GPUS = {"cpu": 3, "memory": 1, GPU: 5}
OTHER_SCORERS = (
    Enabled("MostAllocated", scorers.MostAllocated(WITH_GPUS), 7),
    Enabled("Balanced", scorers.Balanced(WITH_GPUS), 2),
    Enabled("ShardPreference", scorers.ShardPreference({"a": 10, "c": 35})),
)
SHARDS = "abcd"


def some(random, choices, odds=0.2):
    return [each for each in choices if random.random() < odds]


def random_node(random, name):
    allocatable = {"cpu": random.choice([2000, 8000]), "memory": random.choice([0, 8, 32]) << 30, "pods": 4}
    allocatable |= dict(some(random, [(GPU, 4), (RECLAIMED, 4000), (EXCLUSIVE_CPUS, 4)], 0.5))
    # Round fractions make ties, and scores that lie on a whole number.
    parts = [0, 0, 0.1, 0.25, 0.5, 1, 1.25, random.random()]
    return Node(
        name,
        allocatable,
        requested := {each: int(amount * random.choice(parts)) for each, amount in allocatable.items()},
        {"zone": random.choice("xyz")},
        tuple(some(random, TAINTS)),
        unschedulable=random.random() < 0.1,
        padding=dict(some(random, [("cpu", 100), ("memory", 200 << 20)])),
        held_by_runs=dict(some(random, requested.items(), 0.5)),
        threads_per_core=random.choice([1, 2]),
    )


def random_demand(random):
    sizes = {"cpu": random.choice([500, 2000, random.randrange(9000)]), "memory": random.randrange(9) << 30}
    requests = dict(some(random, sizes.items(), 0.9)) | {"pods": 1}
    requests |= dict(some(random, [(GPU, 1), (RECLAIMED, 500), (EXCLUSIVE_CPUS, random.choice([1, 2]))]))
    requests |= dict(some(random, [("memory", 1 << 63)], 0.03))
    zones = [Term((Requirement("zone", "In", (zone,)),)) for zone in "xy"]
    preferred = some(random, [Preferred(30, zones[0]), Preferred(7, zones[1])])
    return Demand(
        requests,
        node_name="".join(some(random, "1", 0.05)),
        node_selector=dict(some(random, [("zone", "x")], 0.1)),
        affinity=NodeAffinity(preferred=tuple(preferred)),
        tolerations=tuple(Toleration(each.key, "Exists") for each in some(random, TAINTS, 0.1)),
        shards=tuple(some(random, SHARDS, 0.05)),
        parent_shard=random.choice([None, None, "b"]),
    )


def random_shard(random, name):
    facts = ShardFacts(name, is_local=random.random() < 0.2, is_cordoned=random.random() < 0.1)
    nodes = [random_node(random, str(index)) for index in range(random.choice([0, 1, 8, 8, 8]))]
    if nodes and random.random() < 0.03:
        nodes[0] = structs.replace(nodes[0], allocatable=nodes[0].allocatable | {"memory": 1 << 62})
    return facts, nodes


def engine_of(policy, shards, min_table_nodes):
    with patch.object(engine, "MIN_TABLE_NODES", min_table_nodes):
        made = engine.Engine(policy)
        for facts, nodes in shards.values():
            made.show(facts, nodes, (), 0)
    return made


def in_any_order(shard_scores):
    return [structs.replace(each, rejections=frozenset(each.rejections)) for each in shard_scores]


@pytest.mark.parametrize("chosen", [DEFAULT_POLICY.scorers, OTHER_SCORERS, ()])
def test_the_table_decides_as_a_plain_pass_over_all_nodes_does(chosen, monkeypatch):
    monkeypatch.setattr(engine, "MIN_TABLE_NODES", 0)
    policy, placed = Policy(REQUIRED_FILTERS, chosen, autoscaled=frozenset("b")), 0
    for seed in range(25):
        random = Random(seed)
        shards = {name: random_shard(random, name) for name in SHARDS}
        tabled, demands = engine_of(policy, shards, 0), [random_demand(random) for _ in range(8)]
        for _ in range(40):
            for name in some(random, SHARDS, 0.05):
                shards[name] = random_shard(random, name)
                tabled.show(*shards[name], (), 0)
            plain = engine_of(policy, shards, math.inf)
            wanted, names = random.choice(demands), random.sample(SHARDS, random.randint(0, len(SHARDS)))

            found = tabled.score_shards(wanted, names)

            assert in_any_order(found) == in_any_order(plain.score_shards(wanted, names)), seed
            for name in names[:1]:
                homes = [each.fits_once_vacated(wanted, name) for each in (tabled, plain)]
                assert homes[0] == homes[1], seed
            if best := next((each for each in found if each.best), None):
                placed += 1
                facts, nodes = shards[best.shard]
                nodes = [each.with_run(wanted) if each.name == best.best else each for each in nodes]
                shards[best.shard] = facts, nodes
                tabled.assume(wanted, best.shard, best.best)
                tabled.show(facts, nodes, (), 0)
    assert placed > 300


def test_a_new_size_is_placed_without_showing_nodes_to_any_plugin():
    nodes = [node(str(index), cpus=8 + index, memory=1 << 40) for index in range(engine.MIN_TABLE_NODES)]
    fleet = engine.Engine(DEFAULT_POLICY)
    fleet.show(ShardFacts("s"), nodes, (), 0)
    fleet.score_shards(demand(), ["s"])
    fleet.fits_once_vacated(demand(), "s")

    with (
        patch.object(filters.TaintToleration, "filter") as by_taints,
        patch.object(filters.NodeResourcesFit, "filter") as by_size,
        patch.object(scorers.LeastAllocated, "score") as score,
    ):
        for cpus in (57, 56, 55):
            (found,) = fleet.score_shards(demand(cpus), ["s"])
            assert found.best == str(cpus - 8)
            assert len(fleet.fits_once_vacated(demand(cpus), "s")) == 58 - cpus
            fleet.assume(demand(cpus), "s", found.best)

    assert (by_taints.call_count, by_size.call_count, score.call_count) == (0, 0, 0)
