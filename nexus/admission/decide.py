"""One round of the dispatcher."""

import heapq
from collections import deque
from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from nexus.admission.capacity import ShardLoad, open_to
from nexus.admission.lanes import Lane, Waiting


class Assignment(Struct, frozen=True):
    run_seq: int
    shard: str
    shape: str


def decide(heads: Mapping[Lane, Sequence[Waiting]], loads: Sequence[ShardLoad]) -> list[Assignment]:
    """Fill the shards from the lanes, each of which lists its first runs in order.

    Higher priority goes first; then children, whose parents hold capacity while they wait; then
    the oldest. A shape that already holds half of a cluster's allowance goes after all others.
    """
    loads = [structs.replace(load, held=load.held.copy()) for load in loads]
    lanes = {lane: deque(waiting) for lane, waiting in heads.items()}
    return _fill(lanes, loads, may_crowd=False) + _fill(lanes, loads, may_crowd=True)


def _fill(lanes: dict[Lane, deque[Waiting]], loads: list[ShardLoad], *, may_crowd: bool) -> list[Assignment]:
    def turn(lane: Lane) -> tuple[int, int, int, Lane]:
        return -lanes[lane][0].priority, -lane.depth, lanes[lane][0].seq, lane

    assignments = []
    turns = sorted(turn(lane) for lane, waiting in lanes.items() if waiting)
    while turns:
        *_, lane = heapq.heappop(turns)
        usable = [load for load in open_to(lane, loads) if may_crowd or not load.is_crowded_by(lane)]
        if not usable:
            continue
        chosen = max(usable, key=lambda load: load.room_for(lane))
        chosen.held[lane.shape] += 1
        assignments.append(Assignment(lanes[lane].popleft().seq, chosen.terms.name, lane.shape))
        if lanes[lane]:
            heapq.heappush(turns, turn(lane))
    return assignments
