import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from nexus.placement import Demand, Node, ShardFacts, Taint
from nexus.placement.amounts import pod_requests
from nexus.placement.defaults import DEFAULT_POLICY, REQUIRED_FILTERS
from nexus.placement.engine import Engine
from nexus.placement.plugins import Enabled, Policy
from nexus.placement.score_cache import normalised
from nexus.placement.scorers import Balanced, LeastAllocated, MostAllocated, ShardPreference
from tests.plugins.samples import AboveAverage
from tests.support.snapshots import GPU, demand, node

SHARD = ShardFacts("s")


def engine_of(policy=DEFAULT_POLICY, unbound=(), **nodes):
    engine = Engine(policy)
    for name, of_shard in nodes.items():
        engine.show(ShardFacts(name), of_shard, unbound, 0)
    return engine


def best_shard(wanted, policy=DEFAULT_POLICY, **nodes):
    return max(engine_of(policy, **nodes).score_shards(wanted, nodes), key=lambda each: each.total).shard


def only(scorer):
    return Policy(REQUIRED_FILTERS, (Enabled("it", scorer),))


def container(cpu, **fields):
    return {"resources": {"requests": {"cpu": cpu}}, **fields}


@pytest.mark.parametrize(
    ("allocatable", "used", "scores"),
    [
        ((4000, 10000), (3000, 5000), (37, 62, 87)),
        ((6000, 10000), (3000, 5000), (50, 50, 100)),
        ((10000, 20000), (6000, 0), (70, 30, 70)),
        ((10000, 20000), (6000, 5000), (57, 42, 82)),
        ((4000, 10000), (6000, 0), (50, 50, 50)),
        ((0, 0), (1, 1), (0, 0, 100)),
    ],
)
def test_allocation_scores_are_those_of_kube_scheduler(allocatable, used, scores):
    asked, offered = (dict(zip(("cpu", "memory"), each, strict=True)) for each in (used, allocatable))

    got = [
        each().score(Demand(asked), SHARD, [Node("n", offered)])
        for each in (LeastAllocated, MostAllocated, Balanced)
    ]

    assert got == [[score] for score in scores]


def test_counts_are_normalised_as_kube_scheduler_does():
    assert [normalised(raw, "most", 4) for raw in (1, 2, 3, 4)] == [25, 50, 75, 100]
    assert [normalised(raw, "fewest", 4) for raw in (1, 2, 3, 4)] == [75, 50, 25, 0]
    assert (normalised(0, "most", 0), normalised(0, "fewest", 0)) == (0, 100)


def test_a_pod_holds_the_most_that_it_ever_asks_for_and_its_overhead():
    sidecar = container("1", restartPolicy="Always")
    spec = {"containers": [container("2")], "overhead": {"cpu": "250m"}}

    assert pod_requests(spec | {"initContainers": [sidecar, container("4")]})["cpu"] == 5250
    assert pod_requests(spec | {"initContainers": [container("4"), sidecar]})["cpu"] == 4250
    assert pod_requests(spec | {"initContainers": [container("1"), sidecar]})["cpu"] == 3250


def test_each_node_is_put_down_to_the_first_filter_that_refuses_it():
    nodes = [
        node("cordoned", gpus=1, unschedulable=True),
        node("tainted", gpus=1, taints=(Taint("team", "NoSchedule", "x"),)),
        node("elsewhere", gpus=1),
        node("plain", labels={"zone": "a"}),
        node("right", gpus=1, labels={"zone": "a"}),
    ]

    (found,) = engine_of(s=nodes).score_shards(demand(gpus=1, node_selector={"zone": "a"}), ["s"])

    assert found.best == "right"
    assert set(found.rejections) == {
        ("NodeUnschedulable", "marked unschedulable", 1),
        ("TaintToleration", "untolerated taint team=x", 1),
        ("NodeAffinity", "not matched by its node affinity or selector", 1),
        ("NodeResourcesFit", f"Insufficient {GPU}", 1),
    }


def test_a_node_name_leaves_that_node_alone_in_the_running():
    (found,) = engine_of(s=[node("a", cpus=99), node("b")]).score_shards(demand(node_name="b"), ["s"])

    assert found.best == "b"


def test_each_scorer_sways_the_choice_its_own_way():
    nodes = {
        "empty": [node(memory=1 << 40)],
        "busy": [node(memory=1 << 40, others=4, labels={"disk": "ssd"})],
    }
    term = {"weight": 1, "preference": {"matchExpressions": [{"key": "disk", "operator": "Exists"}]}}
    likes_ssd = Demand.of_pod(
        {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}}
    )

    assert best_shard(demand(), **nodes) == "empty"
    assert best_shard(demand(), only(MostAllocated()), **nodes) == "busy"
    assert best_shard(demand(), only(ShardPreference({"busy": 1})), **nodes) == "busy"
    assert best_shard(demand(parent_shard="busy"), **nodes) == "busy"
    assert best_shard(likes_ssd, **nodes) == "busy"


def test_runs_that_are_not_yet_bound_count_even_if_their_node_was_taken():
    nodes = [node("meant", cpus=2, others=2), node("other", cpus=2)]

    (found,) = engine_of(unbound=[(demand(2), "meant")], s=nodes).score_shards(demand(), ["s"])

    assert found.best is None


def test_an_autoscaled_shard_takes_what_none_of_its_nodes_fits():
    policy = Policy(REQUIRED_FILTERS, autoscaled=frozenset({"s"}))

    found = [engine_of(policy, s=[node(cpus=2)]).score_shards(demand(cpus), ["s"])[0] for cpus in (2, 3)]

    assert [(bool(each.best), each.is_sure) for each in found] == [(True, True), (True, False)]


SIZES = st.builds(demand, st.integers(1, 3), gpus=st.integers(0, 1))
NODES = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 2), st.booleans()), min_size=1, max_size=4).map(
    lambda drawn: [
        node(str(index), cpus, 1 << 30, gpus, taints=(Taint("t", "PreferNoSchedule"),) * is_tainted)
        for index, (cpus, gpus, is_tainted) in enumerate(drawn)
    ]
)


@pytest.mark.parametrize("unpromised", [(), (Enabled("it", AboveAverage(), 9),)])
@given(first=NODES, second=NODES, events=st.lists(SIZES | NODES, max_size=12))
def test_what_the_engine_remembers_never_changes_its_answer(unpromised, first, second, events):
    nodes, policy = {"a": first, "b": second}, Policy(REQUIRED_FILTERS, DEFAULT_POLICY.scorers + unpromised)
    engine = engine_of(policy, **nodes)

    def plain(shard_scores):
        return [structs.replace(each, rejections=tuple(sorted(each.rejections))) for each in shard_scores]

    for event in events:
        if isinstance(event, list):
            nodes["a"] = event
            engine.show(ShardFacts("a"), event, (), 0)
            continue
        found = engine.score_shards(event, nodes)
        assert plain(found) == plain(engine_of(policy, **nodes).score_shards(event, nodes))
        assert engine.examine(event, list(nodes)) == engine_of(policy, **nodes).examine(event, list(nodes))
        if (best := max(found, key=lambda each: each.total)).best:
            engine.assume(event, best.shard, best.best)
            nodes[best.shard] = [
                each.with_run(event) if each.name == best.best else each for each in nodes[best.shard]
            ]
