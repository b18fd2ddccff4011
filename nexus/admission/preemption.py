"""Whom a waiting run may preempt.

The rules between queues are chosen so that the queue which loses a run has no grounds to take its room back.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import Protocol

from msgspec import Struct

from nexus.admission.capacity import ShardLoad
from nexus.admission.lanes import Lane, Waiting
from nexus.admission.queues import QueueLoad
from nexus.admission.room import Occupant, Occupants, cost_of, make_room
from nexus.admission.shares import weighted_share
from nexus.admission.snapshot import FleetSnapshot
from nexus.placement import Demand
from nexus.placement.amounts import PODS, Amounts, total

# A run that has been preempted this often is protected at the start of each attempt, for twice as long each
# time. So it is preempted only so often, and then runs to its end.
UNPROTECTED_PREEMPTIONS = 3
FIRST_PROTECTION_SECONDS = 60
IDLE_PRIORITY = -(2**31)  # This is below the priority of any run.
_ROUNDING = 1e-12


class Grounds(StrEnum):
    """Why a run may take another's room, as words about the run that takes it."""

    PRIORITY = "has a higher priority in the same queue"
    GUARANTEE = "is within its queue's guarantee"
    FAIR_SHARE = "is in a queue that has less than its fair share"


class Nomination(Struct, frozen=True):
    """A waiting run for which room is being freed. It goes first, and no other run gets that room."""

    lane: Lane
    run: Waiting
    shard: str
    nodes: Sequence[str]
    has_fallen_back: bool = False
    is_ready: bool = False  # Its victims have all stopped.


class Preemption(Struct, frozen=True):
    nomination: Nomination
    victims: Sequence[tuple[Occupant, Grounds]]


class Preemptor(Protocol):
    """A round's way to preempt. Reading a large fleet's runs is costly, so the round asks only when stuck."""

    def may_serve(self, queue: str, priority: float = math.inf) -> bool:
        """Return False if no run of that queue and priority can have grounds against any other."""

    def plan(self, lane: Lane, run: Waiting, demand: Demand, loads: Sequence[ShardLoad]) -> Preemption | None:
        """Return the result of `plan_preemption`, or None if the run is not to preempt just now."""


def protected_until(started_at: float | None, preemptions: int) -> float:
    if preemptions < UNPROTECTED_PREEMPTIONS:
        return -math.inf
    doublings = min(preemptions - UNPROTECTED_PREEMPTIONS, 40)
    return math.inf if started_at is None else started_at + FIRST_PROTECTION_SECONDS * 2.0**doublings


def has_made_progress(started_at: float | None, saved_at: float | None) -> bool:
    """Whether an attempt has saved real work. Its preemption then does not count towards a protection."""
    return (
        None not in (started_at, saved_at) and (saved_at or 0) - (started_at or 0) >= FIRST_PROTECTION_SECONDS
    )


def may_have_grounds(
    snapshot: FleetSnapshot, queue: str, priority: float, lowest_priorities: dict[str, int]
) -> bool:
    """Return False if no run of this queue and priority could preempt any other, which saves a search.

    `lowest_priorities` has, for each queue, the lowest priority among its preemptible runs.
    """
    if priority > lowest_priorities.get(queue, math.inf):
        return True
    own = snapshot.queues[queue]
    return any(
        own.guaranteed or _share(snapshot, own, own.used) < _share(snapshot, other, other.used)
        for name in lowest_priorities
        if name != queue and (other := snapshot.queues.get(name))
    )


def plan_preemption(
    lane: Lane,
    run: Waiting,
    demand: Demand,
    loads: Sequence[ShardLoad],
    occupants: Occupants,
    snapshot: FleetSnapshot,
) -> Preemption | None:
    """Choose the victims, and note them as leaving. There are none if those that leave already suffice."""
    preemptor = _Preemptor(
        snapshot, snapshot.queues[lane.queue], run.priority, demand.total, occupants.leaving
    )
    room = make_room(lane, demand, loads, occupants, snapshot, preemptor.may_take)
    if room is None or not (room.victims or occupants.leaving):
        return None
    if room.victims and not cost_of(room.victims, snapshot.now)[0]:
        return None  # Runners that give way by themselves are enough.
    victims = [
        (each, grounds)
        for of_queue in _by_queue(room.victims).values()
        for grounds in [preemptor.grounds_against(of_queue) or Grounds.FAIR_SHARE]
        for each in of_queue
    ]
    for each in room.victims:
        occupants.note_leaving(each)
    return Preemption(
        Nomination(lane, run, room.load.terms.name, room.nodes, demand.has_fallen_back), victims
    )


class _Preemptor:
    def __init__(
        self,
        snapshot: FleetSnapshot,
        queue: QueueLoad,
        priority: int,
        requests: Amounts,
        leaving: Sequence[Occupant],
    ) -> None:
        self._snapshot, self._queue, self._priority = snapshot, queue, priority
        self._leaving = _by_queue(leaving)
        used = self._staying(queue)
        self._is_empty = not used[PODS]
        then = used + Counter(requests)
        self._is_guaranteed = max(queue.above_guarantee(then, requests), default=1) <= 0
        self._share = _share(snapshot, queue, then)
        weights = (each.weight for each in snapshot.queues.values() if each is queue or each.used[PODS])
        # Each queue is entitled to its weight's part of the fleet, which gives all of them this same share.
        self._fair_share = 1 / sum(weights) + _ROUNDING
        self._answers: dict[tuple[int, ...], Grounds | None] = {}

    def may_take(self, victims: Sequence[Occupant]) -> bool:
        # A runner that has nothing to do gives way to anyone, and has no priority to defend its room with.
        defended = [each for each in victims if each.priority > IDLE_PRIORITY]
        if len(defended) == 1:
            return bool(self.grounds_against(defended))
        return all(map(self.grounds_against, _by_queue(defended).values()))

    def grounds_against(self, victims: Sequence[Occupant]) -> Grounds | None:
        """Return why the run may take the room of these victims, which are all of one queue, or None."""
        name = victims[0].demand.queue
        if name == self._queue.name:
            return Grounds.PRIORITY if all(each.priority < self._priority for each in victims) else None
        # Runs of one configuration share their demand, so most questions have been answered before.
        if (key := tuple([id(each.demand) for each in victims])) not in self._answers:
            self._answers[key] = self._between_queues(self._snapshot.queues[name], victims)
        return self._answers[key]

    def _between_queues(self, other: QueueLoad, victims: Sequence[Occupant]) -> Grounds | None:
        taken = total(each.demand.total for each in victims)
        after = self._staying(other) - taken
        # Each of these is what the other queue would hold before its last victim went.
        befores = [after + Counter(each.demand.total) for each in victims]
        if self._is_guaranteed and any(
            max(other.above_guarantee(each, taken), default=1) > 0 for each in befores
        ):
            return Grounds.GUARANTEE
        before = max(_share(self._snapshot, other, each) for each in befores)
        is_last = not after[PODS]
        if (
            min(other.above_guarantee(after, taken), default=0) < 0
            or before <= max(self._fair_share, self._share + _ROUNDING)
            or (is_last and other.weight > self._queue.weight)
        ):
            return None
        is_owed = (
            self._share <= max(self._fair_share, _share(self._snapshot, other, after) + _ROUNDING)
            # Where the room cannot be divided, as with one slot, the heavier queue gets it.
            or (self._is_empty and self._queue.weight > other.weight)
        )
        return Grounds.FAIR_SHARE if is_owed else None

    def _staying(self, queue: QueueLoad) -> Counter[str]:
        return queue.used - total(each.demand.total for each in self._leaving.get(queue.name, ()))


def _share(snapshot: FleetSnapshot, queue: QueueLoad, used: Amounts) -> float:
    return weighted_share(queue, used, snapshot.capacity)


def _by_queue(occupants: Sequence[Occupant]) -> dict[str, list[Occupant]]:
    by_queue = defaultdict(list)
    for each in occupants:
        by_queue[each.demand.queue].append(each)
    return by_queue
