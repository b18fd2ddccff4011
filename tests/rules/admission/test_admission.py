from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus.admission.assigner import Explanation
from nexus.admission.capacity import Cordon, NodeCache, ShardLoad, ShardTerms
from nexus.admission.explanations import verdicts_of
from nexus.admission.queues import QueueLoad
from nexus.admission.snapshot import Reservations
from nexus.placement.defaults import REQUIRED_FILTERS
from nexus.placement.plugins import Enabled, Policy
from tests.support.snapshots import (
    PATIENCE,
    amounts,
    decide,
    demand,
    lane,
    local,
    node,
    placed,
    shard,
    snapshot,
    started,
    waiting,
)


def test_priority_goes_first_then_children_then_the_oldest():
    heads = {
        lane(): waiting(1, 4),
        lane("big"): waiting(9, priority=5) + waiting(2),
        lane(depth=1): waiting(7),
    }

    assert started(heads, snapshot(local(4))) == [9, 7, 1, 2]


def test_a_lent_slot_goes_only_to_a_run_deeper_than_its_lender():
    heads = {
        lane(): waiting(1, priority=9),
        lane(depth=1): waiting(2, priority=9),
        lane(depth=2): waiting(3, 4),
    }

    assert started(heads, snapshot(local(1, held=2, lenders=[0, 1]))) == [3]


def test_a_shard_that_fails_to_create_jobs_gets_only_the_runs_without_a_choice():
    failing = ShardLoad(ShardTerms("failing", 100), create_error="forbidden")

    assignments = decide(
        {lane(): waiting(1, 2), lane(shards=("failing",)): waiting(3)}, snapshot(failing, local(1))
    )

    assert [(each.run_seq, each.shard) for each in assignments] == [(1, "local"), (3, "failing")]


def test_no_shape_fills_a_cluster_while_another_waits():
    heads = {lane("gpu"): waiting(*range(100)), lane("cpu"): waiting(200, 201)}

    shapes = Counter(each.shape for each in decide(heads, snapshot(shard("a", 10))))

    assert shapes == {"gpu": 8, "cpu": 2}


def test_a_run_with_a_choice_avoids_a_dead_or_fuller_shard():
    dead = ShardLoad(ShardTerms("dead", 10), problem="down")
    busy = ShardLoad(ShardTerms("busy", 10), held=Counter(other=3))

    (assignment,) = decide({lane(): waiting(1)}, snapshot(dead, busy, shard("idle", 10)))

    assert assignment.shard == "idle"


@given(
    st.dictionaries(
        st.builds(
            lane, st.sampled_from("xyz"), st.integers(0, 1), st.sampled_from([(), ("a",), ("b",), ("c",)])
        ),
        st.integers(0, 12),
    ),
    st.integers(1, 10),
    st.integers(0, 10),
)
def test_limits_hold_and_no_room_is_left_unused(counts, limit, held):
    seqs = iter(range(1000))
    heads = {each: waiting(*(next(seqs) for _ in range(count))) for each, count in counts.items()}
    loads = [ShardLoad(ShardTerms("a", limit), held=Counter(x=held)), ShardLoad(ShardTerms("b", limit))]

    assignments = decide(heads, snapshot(*loads))

    shard_of = {each.run_seq: each.shard for each in assignments}
    room = {"a": max(0, limit - held), "b": limit}
    taken = Counter(shard_of.values())
    assert len(shard_of) == len(assignments)
    assert all(taken[name] <= room[name] for name in room)
    for each, runs in heads.items():
        allowed = set(each.shards or room) & set(room)
        for run in runs:
            assert (
                shard_of[run.seq] in allowed
                if run.seq in shard_of
                else all(taken[n] == room[n] for n in allowed)
            )


def test_runs_spill_over_when_a_shard_is_full_and_the_rest_wait():
    given = snapshot(shard("a"), shard("b"), nodes={"a": [node(cpus=4)], "b": [node(cpus=2)]})

    shards = placed({lane(): waiting(*range(1, 6), asks=demand(2))}, given)

    assert Counter(shards.values()) == {"a": 2, "b": 1}


def test_room_that_is_spread_over_nodes_is_no_fit():
    given = snapshot(shard("a"), nodes={"a": [node("x", cpus=4, others=2), node("y", cpus=4, others=2)]})

    assert started({lane(): waiting(1, asks=demand(3))}, given) == []


def test_a_fit_that_is_seen_beats_a_shard_whose_nodes_are_not():
    given = snapshot(shard("blind", 2), shard("seen"), nodes={"seen": [node(cpus=1)]})

    assert placed({lane(): waiting(1, 2, 3, 4)}, given) == {1: "seen", 2: "blind", 3: "blind"}


def test_a_shard_that_is_cordoned_or_has_yet_to_list_its_nodes_gets_nothing():
    given = snapshot(shard("a", cordon=Cordon()), shard("b", node_cache=NodeCache()))

    assert started({lane(): waiting(1)}, given) == []


def test_a_paused_queue_starts_nothing_and_holds_no_other_up():
    given = snapshot(local(9), queues=[QueueLoad("paused", is_paused=True)])

    assert started({lane(queue="paused"): waiting(1), lane(): waiting(2)}, given) == [2]


@given(st.lists(st.integers(1, 6), max_size=12), st.integers(0, 12), st.integers(0, 5), st.integers(0, 8))
def test_a_quota_holds_and_only_what_would_break_it_waits(sizes, quota, max_running, used):
    queue = QueueLoad(
        "default", limits={"cpu": quota * 1000, "pods": max_running}, used=Counter(amounts(used))
    )
    heads = {lane(str(seq)): waiting(seq, asks=demand(size)) for seq, size in enumerate(sizes)}

    seqs = started(heads, snapshot(local(99), queues=[queue]))

    left = quota - used - sum(sizes[seq] for seq in seqs)
    assert len(seqs) <= max_running
    assert left >= 0 or not seqs
    assert len(seqs) == max_running or all(size > left for seq, size in enumerate(sizes) if seq not in seqs)


def test_a_child_borrows_the_quota_that_its_parent_holds_and_a_peer_does_not():
    held = amounts(2, pods=1)
    queue = QueueLoad("default", limits=held, used=Counter(held), lenders=[(0, held)])
    heads = {lane(): waiting(1, priority=9), lane(depth=1): waiting(2, 3)}

    assert started(heads, snapshot(local(9), queues=[queue])) == [2]


def two_half_full_shards():
    nodes = {"a": [node(cpus=8, ours=6)], "b": [node(cpus=8, ours=5)]}
    return snapshot(shard("a"), shard("b"), nodes=nodes)


def test_smaller_runs_pass_one_that_cannot_start():
    heads = {lane("big"): waiting(1, waited=PATIENCE - 1, asks=demand(8)), lane(): waiting(*range(2, 9))}

    assert Counter(placed(heads, two_half_full_shards()).values()) == {"a": 2, "b": 3}


def test_after_its_patience_the_nearest_shard_and_no_other_is_kept_for_it():
    heads = {lane("big"): waiting(1, 2, waited=PATIENCE, asks=demand(8)), lane(): waiting(*range(3, 9))}
    given = two_half_full_shards()

    assert Counter(placed(heads, given).values()) == {"a": 2}
    assert given.reservations.shards == {"b": 1}


def test_a_reservation_stays_on_its_shard():
    given = two_half_full_shards()
    given.reservations = Reservations(shards={"a": 1})

    decide({lane("big"): waiting(1, waited=PATIENCE, asks=demand(8))}, given)

    assert given.reservations.shards == {"a": 1}


def test_nothing_is_kept_for_a_run_that_no_node_could_ever_fit():
    heads = {lane("huge"): waiting(1, waited=PATIENCE, asks=demand(9)), lane(): waiting(*range(2, 9))}

    assert len(started(heads, two_half_full_shards())) == 5


def test_a_reservation_does_not_keep_out_the_child_that_would_end_it():
    given = snapshot(shard("a", lenders=[0]), nodes={"a": [node(cpus=8, ours=4)]})
    heads = {lane("big"): waiting(1, priority=9, waited=PATIENCE, asks=demand(8)), lane(depth=1): waiting(2)}

    assert started(heads, given) == [2]


def test_quota_is_saved_up_for_a_run_that_has_waited_long():
    def start_with(waited):
        queue = QueueLoad("default", limits=amounts(8), used=Counter(amounts(4, pods=1)))
        heads = {lane("big"): waiting(1, waited=waited, asks=demand(8)), lane(): waiting(2)}
        return started(heads, snapshot(local(9), queues=[queue]))

    assert (start_with(0), start_with(PATIENCE)) == ([2], [])


def test_saving_up_one_resource_does_not_stop_runs_that_ask_for_none_of_it():
    queue = QueueLoad("default", limits=amounts(99, gpus=2), used=Counter(amounts(1, gpus=1, pods=1)))
    heads = {
        lane("two"): waiting(1, waited=PATIENCE, asks=demand(gpus=2)),
        lane("one"): waiting(2, asks=demand(gpus=1)),
        lane(): waiting(3),
    }

    assert started(heads, snapshot(local(9), queues=[queue])) == [3]


class NotOn:
    def __init__(self, name):
        self.filter = lambda demand, shard, nodes: [
            "no" if demand.requests["cpu"] > 1000 and each.name == name else None for each in nodes
        ]


@pytest.mark.parametrize(("refused", "reserved"), [("idle", {"a": 1}), ("busy", {})])
def test_a_reservation_counts_only_the_nodes_that_plugins_allow(refused, reserved):
    nodes = [node("busy", ours=1), node("idle", cpus=8 if refused == "idle" else 2)]
    given = snapshot(
        shard("a"), nodes={"a": nodes}, policy=Policy((*REQUIRED_FILTERS, Enabled("it", NotOn(refused))))
    )

    decide({lane("big"): waiting(1, waited=PATIENCE, asks=demand(8))}, given)

    assert given.reservations.shards == reserved


def test_an_autoscaler_is_no_way_around_a_plugin():
    policy = Policy((*REQUIRED_FILTERS, Enabled("it", NotOn("n"))), autoscaled=frozenset("a"))
    heads = {lane("refused"): waiting(1, asks=demand(2)), lane("large"): waiting(2, asks=demand(9))}

    assert started(heads, snapshot(shard("a"), nodes={"a": [node("n")]}, policy=policy)) == [2]


def test_an_explanation_names_the_best_few_shards_and_counts_the_rest_by_reason():
    nodes = {f"fits-{used}": [node(cpus=100, others=used)] for used in range(90, -1, -10)}
    nodes |= {f"full-{index}": [node(others=8)] for index in range(180)}
    closed = [shard(f"closed-{index}", cordon=Cordon(reason=f"no. {index}")) for index in range(10)]

    (assignment,) = decide({lane(): waiting(1)}, snapshot(*map(shard, nodes), *closed, nodes=nodes))

    explanation = assignment.explanation
    assert [each.shard for each in explanation.shard_scores] == [f"fits-{used}" for used in range(0, 50, 10)]
    assert dict(explanation.other_shards) == {
        "Insufficient cpu": 180,
        "the run would have fitted": 5,
        **{f"the shard is cordoned (no. {index})": 1 for index in range(3)},
        "other reasons": 7,
    }
    assert len(msgspec.json.encode(explanation)) < 1000


def test_an_explanation_that_was_stored_without_counts_is_still_read():
    stored = (
        '[["ShardState"],[["Balanced",1]],[["east",2,[],"n",true,90,[90],[]],'
        '["west",0,[["ShardState","the shard is cordoned",0]],null,false,0,[],[]]]]'
    )

    explanation = msgspec.json.decode(stored, type=Explanation)

    verdicts = [(each.name, each.chosen, each.total) for each in verdicts_of(explanation, "east")]
    assert (verdicts, explanation.other_shards) == ([("east", True, 90), ("west", False, None)], ())
