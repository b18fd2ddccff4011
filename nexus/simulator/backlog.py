"""The waiting runs, in lanes, as the database has them for the dispatcher."""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import msgspec

from nexus.admission.decide import LOOKAHEAD
from nexus.admission.lanes import Lane, Waiting
from nexus.placement import Demand
from nexus.templates.configuration import rough_size


def _turn(run: Waiting) -> tuple[int, int]:
    return -run.priority, run.seq


class Backlog:
    def __init__(self) -> None:
        self.lanes: dict[Lane, list[Waiting]] = {}
        self.by_queue: Counter[str] = Counter()
        self.runs: dict[int, tuple[Lane, Waiting]] = {}
        self._by_demand: dict[Lane, dict[bytes, list[Waiting]]] = defaultdict(dict)

    def add(self, run: Waiting, depth: int) -> None:
        demand = run.demand
        sizes = {name: rough_size(amount * 1000) for name, amount in demand.requests.items()}
        shape = msgspec.json.encode(
            [sizes, demand.tolerations, demand.affinity, demand.node_selector, demand.replicas],
            order="sorted",
        )
        lane = Lane(demand.queue, shape.decode(), depth, demand.shards)
        insort(self.lanes.setdefault(lane, []), run, key=_turn)
        insort(self._by_demand[lane].setdefault(msgspec.json.encode(demand), []), run, key=_turn)
        self.runs[run.seq] = lane, run
        self.by_queue[lane.queue] += 1

    def remove(self, seq: int) -> None:
        lane, run = self.runs.pop(seq)
        self.by_queue[lane.queue] -= 1
        by_demand, key = self._by_demand[lane], msgspec.json.encode(run.demand)
        for runs in (self.lanes[lane], by_demand[key]):
            del runs[bisect_left(runs, _turn(run), key=_turn)]
        if not by_demand[key]:
            del by_demand[key]
        if not by_demand:
            del self.lanes[lane], self._by_demand[lane]

    def fitting_behind(
        self, lane: Lane, behind: Waiting, fits: Callable[[Demand], bool]
    ) -> Iterator[Waiting]:
        """Return the first few later runs of each kind that fits.

        The real dispatcher reaches them within seconds, page by page.
        """
        kinds = self._by_demand[lane].values()
        firsts = [
            runs[start : start + LOOKAHEAD]
            for runs in (kinds if len(kinds) > 1 else ())
            if (start := bisect_right(runs, _turn(behind), key=_turn)) < len(runs) and fits(runs[0].demand)
        ]
        return heapq.merge(*firsts, key=_turn)
