from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from nexus.admission.capacity import ShardLoad, ShardTerms
from nexus.admission.decide import decide
from nexus.admission.lanes import Lane, Waiting


def lane(shape="small", depth=0, shards=()):
    return Lane("default", shape, depth, shards)


def waiting(*seqs, priority=0):
    return [Waiting(seq, priority) for seq in seqs]


def local(limit, held=0, lenders=()):
    return ShardLoad(
        ShardTerms("local", limit, is_local=True), held=Counter(small=held), lenders=list(lenders)
    )


def started(heads, *loads):
    return [assignment.run_seq for assignment in decide(heads, loads)]


def test_priority_goes_first_then_children_then_the_oldest():
    heads = {
        lane(): waiting(1, 4),
        lane("big"): waiting(9, priority=5) + waiting(2),
        lane(depth=1): waiting(7),
    }

    assert started(heads, local(4)) == [9, 7, 1, 2]


def test_a_lent_slot_goes_only_to_a_run_deeper_than_its_lender():
    heads = {
        lane(): waiting(1, priority=9),
        lane(depth=1): waiting(2, priority=9),
        lane(depth=2): waiting(3, 4),
    }

    assert started(heads, local(1, held=2, lenders=[0, 1])) == [3]


def test_a_shard_that_fails_to_create_jobs_gets_only_the_runs_without_a_choice():
    failing = ShardLoad(ShardTerms("failing", 100), create_error="forbidden")

    assignments = decide({lane(): waiting(1, 2), lane(shards=("failing",)): waiting(3)}, [failing, local(1)])

    assert [(each.run_seq, each.shard) for each in assignments] == [(1, "local"), (3, "failing")]


def test_no_shape_fills_a_cluster_while_another_waits():
    heads = {lane("gpu"): waiting(*range(100)), lane("cpu"): waiting(200, 201)}

    shapes = Counter(each.shape for each in decide(heads, [ShardLoad(ShardTerms("a", 10))]))

    assert shapes == {"gpu": 8, "cpu": 2}


def test_a_run_with_a_choice_avoids_a_dead_or_fuller_shard():
    dead = ShardLoad(ShardTerms("dead", 10), problem="down")
    busy = ShardLoad(ShardTerms("busy", 10), held=Counter(other=3))

    (assignment,) = decide({lane(): waiting(1)}, [dead, busy, ShardLoad(ShardTerms("idle", 10))])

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

    assignments = decide(heads, loads)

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
