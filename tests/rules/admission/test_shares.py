import itertools
import random
from collections import Counter

import pytest

from nexus.admission.lanes import Waiting
from nexus.admission.queues import QueueLoad
from nexus.admission.shares import Deficits
from tests.support.snapshots import (
    NOW,
    decide,
    demand,
    lane,
    local,
    node,
    shard,
    snapshot,
    started,
    waiting,
)


def time_held(weights, slots, seconds_of, starts=2000, deficits=None):
    """Return the part of all slot time that each queue held, while every queue had a backlog."""
    deficits, seqs, running, held, now = deficits or Deficits(), itertools.count(), [], Counter(), 0
    while starts > 0:
        used = Counter(queue for _, queue in running)
        queues = [QueueLoad(name, weight, used=Counter(pods=used[name])) for name, weight in weights.items()]
        heads = {lane(queue=name): (Waiting(seq, 0, NOW) for seq in seqs) for name in weights}
        for assignment in decide(heads, snapshot(local(slots, len(running)), queues=queues), deficits):
            running.append((now + seconds_of(assignment.queue), assignment.queue))
            starts -= 1
        before, now = now, min(running)[0]
        for _, queue in running:
            held[queue] += now - before
        running = [each for each in running if each[0] > now]
    return {name: held[name] / held.total() for name in weights}


@pytest.mark.parametrize("slots", [1, 2, 3, 7, 10, 50])
def test_backlogged_queues_get_shares_within_five_percent_of_their_weights(slots):
    lengths = random.Random(slots)

    shares = time_held({"a": 1, "b": 2, "c": 4}, slots, lambda _: lengths.uniform(5, 15))

    assert shares == pytest.approx({"a": 1 / 7, "b": 2 / 7, "c": 4 / 7}, rel=0.05)


def test_long_runs_earn_a_queue_no_more_than_short_ones():
    lengths = random.Random(1)

    shares = time_held(
        {"long": 1, "short": 1}, 20, lambda queue: lengths.uniform(1, 2) * (10 if queue == "long" else 1)
    )

    assert shares == pytest.approx({"long": 0.5, "short": 0.5}, rel=0.05)


def test_a_queue_alone_gets_everything_and_is_not_punished_for_it():
    deficits, lengths = Deficits(), random.Random(2)

    alone = time_held({"a": 1}, 4, lambda _: lengths.uniform(5, 15), 500, deficits)
    together = time_held({"a": 1, "b": 1}, 4, lambda _: lengths.uniform(5, 15), 100, deficits)

    assert (alone, together) == ({"a": 1}, pytest.approx({"a": 0.5, "b": 0.5}, rel=0.1))


def test_each_queue_is_measured_by_the_resource_that_it_uses_most_of():
    """9 CPUs and 18 GB, for runs of 1 and 4 against runs of 3 and 1: each queue gets 2/3 of its own."""
    given = snapshot(
        shard("s"), nodes={"s": [node(cpus=9, memory=18)]}, queues=[QueueLoad("a"), QueueLoad("b")]
    )
    heads = {
        lane("x", queue="a"): waiting(*range(10), asks=demand(1, 4)),
        lane("y", queue="b"): waiting(*range(10, 20), asks=demand(3, 1)),
    }

    assert Counter(each.queue for each in decide(heads, given)) == {"a": 3, "b": 2}


def test_priority_does_not_reach_across_queues():
    busy = QueueLoad("busy", used=Counter(pods=3))
    heads = {lane(queue="busy"): waiting(1, priority=1000), lane(): waiting(2)}

    assert started(heads, snapshot(local(4, held=3), queues=[busy])) == [2]
