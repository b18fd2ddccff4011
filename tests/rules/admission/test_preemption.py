"""Whom a run preempts, and what becomes of gangs. The simulator plays the dispatcher's own rules."""

import math
from collections import Counter
from itertools import chain, combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nexus.admission import preemption
from nexus.placement.defaults import DEFAULT_POLICY
from nexus.simulator.fleet import Fleet
from nexus.simulator.replay import Replay
from nexus.simulator.workload import Arrival
from nexus.templates.models import QueueSpec
from tests.support.snapshots import demand

LONG = 1_000_000
MAX_PREEMPTIONS = 300


def run(at=0, duration=LONG, cpus=1, memory=0, *, queue="default", preemptible=True, replicas=None, **fields):
    asks = demand(cpus, memory, queue=queue, is_preemptible=preemptible, replicas=replicas)
    return Arrival("", at, duration, asks, **fields)


def nodes(*cpus):
    return {
        "nodes": [
            {"name": f"n{index}", "allocatable": {"cpu": each, "memory": 12}}
            for index, each in enumerate(cpus)
        ]
    }


def play(shard, runs, **queues):
    fleet = Fleet.model_validate({"shards": [{"name": "east", **shard}]})
    specs = {name: QueueSpec.model_validate(spec) for name, spec in queues.items()}
    replay = Replay(fleet, specs, runs, lambda: DEFAULT_POLICY, seed=0)

    def stop_a_loop(_):
        assert len(replay._outcome.preempted) < MAX_PREEMPTIONS, "preemption does not end"

    return replay.play(stop_a_loop)


def victims(outcome):
    return sorted(each.victim for each in outcome.preempted)


def starts(outcome):
    return [each and each.started_at for each in outcome.placings]


@pytest.fixture(params=[nodes(2), {"slots": 2}], ids=["cluster", "local"])
def two(request):
    """A shard with room for two runs."""
    return request.param


def test_only_a_preemptible_run_of_a_lower_priority_is_a_victim(two):
    assert victims(play(two, [run(preemptible=False), run(priority=1), run(1, priority=1)])) == []
    assert victims(play(two, [run(preemptible=False), run(priority=1), run(1, priority=2)])) == [1]


def test_priority_gives_no_grounds_against_another_queue(two):
    assert victims(play(two, [run(queue="a"), run(queue="b"), run(1, queue="b", priority=0)])) == []
    assert victims(play(two, [run(queue="a"), run(queue="b"), run(1, queue="b", priority=9)])) == [1]


def test_the_victim_is_the_one_that_loses_least_since_its_start_or_checkpoint(two):
    assert victims(play(two, [run(), run(50), run(101, priority=1)])) == [1]
    assert victims(play(two, [run(checkpoint_seconds=100), run(50), run(101, priority=1)])) == [0]


def test_the_room_counts_until_the_victim_has_exited_and_no_other_run_gets_it(two):
    runs = [run(exit_seconds=5), run(exit_seconds=20), run(1, 10, replicas=2, priority=1), run(2, priority=0)]

    outcome = play(two, runs)

    assert (victims(outcome), starts(outcome)[2]) == ([0, 1], 21)
    assert starts(outcome)[3] > LONG, "the victims are back in their places, before the later run"


def test_a_queue_takes_back_its_fair_share_and_no_more():
    outcome = play(nodes(6), [run(queue="a")] * 6 + [run(1, queue="b")] * 6, b={"weight": 2})

    assert (len(victims(outcome)), starts(outcome).count(1)) == (4, 4)


def test_a_guarantee_holds_whatever_the_weights():
    light = {"weight": 0.01, "guaranteed": {"cpu": 2}}

    assert len(victims(play(nodes(6), [run(queue="a")] * 6 + [run(1, queue="b")] * 6, b=light))) == 2
    assert len(victims(play(nodes(6), [run(queue="b")] * 6 + [run(1, queue="a")] * 6, b=light))) == 4


def test_a_run_preempts_in_its_own_queue_for_quota():
    assert victims(play(nodes(8), [run(), run(1), run(2, priority=1)], default={"maxRunning": 2})) == [1]


SIZES = st.tuples(st.integers(1, 6), st.integers(0, 8))


@settings(max_examples=150)
@given(st.lists(st.tuples(SIZES, st.booleans()), min_size=3, max_size=12), SIZES)
def test_the_victims_are_the_fewest_and_youngest_that_make_room_on_one_node(others, size):
    runs = [run(at, LONG, *each, preemptible=flag) for at, (each, flag) in enumerate(others)]

    outcome = play(nodes(8, 8), [*runs, run(20, LONG, *size, priority=1)])

    options = []
    for name in ("n0", "n1"):
        here = [
            i for i, each in enumerate(outcome.placings[:-1]) if each.node == name and each.started_at < 20
        ]
        may_go = [index for index in here if others[index][1]]
        for gone in chain.from_iterable(combinations(may_go, count) for count in range(len(may_go) + 1)):
            cpus, memory = map(sum, zip(size, *(others[i][0] for i in here if i not in gone), strict=True))
            if cpus <= 8 and memory <= 12:
                options.append((len(gone), sum(20 - index for index in gone)))
    chosen = [each.victim for each in outcome.preempted if each.at == 20]
    assert (len(chosen), sum(20 - index for index in chosen)) == min(options, default=(0, 0))
    assert (starts(outcome)[-1] == 20) == bool(options)


QUEUES = st.fixed_dictionaries(
    dict.fromkeys(
        "abc",
        st.fixed_dictionaries(
            {"weight": st.sampled_from([1, 1, 2, 5])},
            optional={
                "guaranteed": st.dictionaries(st.sampled_from(["cpu", "memory", "pods"]), st.integers(1, 8))
            },
        ),
    )
)
SHARDS = st.sampled_from([nodes(8), nodes(6, 6), nodes(6, 8, 7), {"slots": 1}, {"slots": 3}, {"slots": 4}])


@settings(max_examples=300)
@given(SHARDS, QUEUES, st.lists(st.tuples(st.sampled_from("abc"), SIZES), min_size=4, max_size=16))
def test_no_two_queues_take_turns_preempting_each_other(shard, queues, wanted):
    """Runs arrive and end far apart. In between, the loser has grounds only if the winner takes yet more."""
    runs = [
        run(100 * at, LONG * (1 + at), *size, queue=name, exit_seconds=1)
        for at, (name, size) in enumerate(wanted)
    ]

    with pytest.MonkeyPatch.context() as patch:  # The protection would end a loop, and so hide it.
        patch.setattr(preemption, "UNPROTECTED_PREEMPTIONS", math.inf)
        outcome = play(shard, runs, **queues)

    takes = [(each.at // 100, each.preemptor, each.victim) for each in outcome.preempted]
    for (at, winner, loser), (later, taker, taken) in combinations(takes, 2):
        name = wanted[winner][0]
        if (at, wanted[loser][0], name) == (later, wanted[taker][0], wanted[taken][0]):
            others = [index for index, each in enumerate(wanted) if each[0] == name and index != winner]
            has_started_more = any(starts(outcome)[index] // 100 == at for index in others)
            # A guarantee of memory does not cover a run that asks for none.
            is_uncovered = "memory" in queues[name].get("guaranteed", ()) and not all(
                size[1] for queue, size in wanted if queue == name
            )
            assert has_started_more or (is_uncovered and taken != winner)


@settings(max_examples=40)
@given(st.integers(10, 2000), st.integers(5, 90), st.sampled_from(["default", "other"]))
def test_no_run_is_starved_by_a_stream_of_runs_that_may_preempt_it(duration, gap, queue):
    stream = [
        run(at, 2, queue=queue, priority=1, preemptible=False)
        for at in range(1, 60 * gap + 3 * duration, gap)
    ]

    outcome = play({"slots": 1}, [run(0, duration), *stream[:400]], other={"weight": 9})

    most = preemption.UNPROTECTED_PREEMPTIONS + math.log2(max(1, duration / 60)) + 1
    assert 1 <= Counter(victims(outcome))[0] <= most


def test_a_gang_preempts_only_if_all_of_it_then_fits():
    held = [run(cpus=3, preemptible=False), run(cpus=3), run(cpus=3)]

    assert victims(play(nodes(4, 4, 4), [*held, run(1, cpus=3, replicas=3, priority=1)])) == []
    assert victims(play(nodes(4, 4, 4), [*held, run(1, cpus=3, replicas=2, priority=1)])) == [1, 2]


def test_two_gangs_never_hold_half_each_and_a_gang_counts_whole_against_its_quota():
    assert starts(play(nodes(2, 2, 2), [run(0, 10, replicas=4, preemptible=False)] * 2)) == [0, 10]
    assert starts(play(nodes(8), [run(0, 10), run(0, 10, replicas=3)], default={"quota": {"cpu": 3}})) == [
        0,
        10,
    ]


@settings(max_examples=15)
@given(
    st.sampled_from([nodes(2, 2), nodes(4), {"slots": 4}]),
    st.integers(2, 4),
    st.sampled_from(["default", "b"]),
)
def test_a_stream_of_small_runs_does_not_starve_a_gang(shard, replicas, queue):
    stream = [run(at, 37, preemptible=False) for at in range(0, 1500, 8)]

    outcome = play(shard, [*stream[:6], run(41, 10, replicas=replicas, queue=queue), *stream[6:]])

    assert starts(outcome)[6] <= 41 + Fleet.model_fields["reserve_after_seconds"].default + 2 * 37
