from collections import Counter

import pytest

from nexus.admission.capacity import Cordon
from nexus.admission.estimates import ordinal, roughly, seconds_to_start
from nexus.admission.queues import QueueLoad
from nexus.admission.reasons import wait_of
from nexus.admission.snapshot import Reservations
from nexus.placement import Taint
from tests.support.snapshots import amounts, demand, lane, node, shard, snapshot


def test_one_reason_covers_the_quota_and_each_shard():
    research = QueueLoad("research", limits=amounts(200), used=Counter(amounts(200)))
    nodes = {"a": [node(str(index), gpus=1) for index in range(13)] + [node(gpus=2).with_run(demand(gpus=1))]}
    given = snapshot(shard("a"), shard("b", cordon=Cordon()), nodes=nodes, queues=[research])

    wait = wait_of(1, lane(queue="research"), demand(gpus=2), given)

    assert wait.reason("research") == (
        "Waiting: queue research is at its quota of 200 CPUs; shard a: 0 of 14 nodes have 2 free GPUs; "
        "shard b is cordoned."
    )
    assert wait.will_pass


def test_a_run_that_nothing_would_ever_fit_is_told_so():
    nodes = {"a": [node("x", cpus=2), node("y", taints=(Taint("gpu", "NoSchedule"),))]}

    wait = wait_of(1, lane(), demand(4), snapshot(shard("a"), nodes=nodes))

    assert wait.clauses() == [
        "shard a: 0 of 2 nodes fit (1: untolerated taint gpu, 1 without 4 free CPUs)",
        "no node there would fit it even if all other runs ended",
    ]
    assert not wait.will_pass


def test_a_reservation_is_told_to_both_sides():
    given = snapshot(shard("a"), nodes={"a": [node(ours=4)]})
    given.reservations = Reservations(shards={"a": 1})

    assert "reserved for this run" in wait_of(1, lane(), demand(8), given).reason("default")
    assert "reserved for a run that" in wait_of(2, lane(), demand(), given).reason("default")


@pytest.mark.parametrize("has_only_lenders", [True, False])
def test_a_deadlock_is_named_only_when_parents_hold_all_the_room(has_only_lenders):
    given = snapshot(
        shard("a", lenders=[0, 0], has_only_lenders=has_only_lenders), nodes={"a": [node(ours=8)]}
    )

    assert ("deadlock" in wait_of(1, lane(depth=1), demand(), given).reason("default")) == has_only_lenders


def test_the_estimate_goes_by_the_starts_since_the_queue_was_last_empty():
    recent = [(900, 1030), (900, 1020), (900, 1010), (900, 1000)]
    yesterday = [(0, 30), (0, 20), (0, 10)]

    assert seconds_to_start(12, [*recent, *yesterday], 950, now=1030) == 120
    assert seconds_to_start(12, recent, 950, now=1060) == 240
    assert seconds_to_start(12, yesterday, 950, now=1030) is None
    assert seconds_to_start(12, [(at, at) for at in (1020, 1010, 1000)], 950, now=1030) is None


def test_numbers_read_as_people_say_them():
    assert [ordinal(each) for each in (1, 2, 3, 11, 12, 21, 1013)] == [
        "1st",
        "2nd",
        "3rd",
        "11th",
        "12th",
        "21st",
        "1,013th",
    ]
    assert [roughly(each) for each in (1, 42, 240, 7200, 300_000)] == [
        "5 s",
        "40 s",
        "4 min",
        "2 h",
        "3 days",
    ]
