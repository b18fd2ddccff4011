"""Plays a workload against a fleet. The dispatcher has a round whenever a run might start."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum

from msgspec import Struct, structs

from nexus.admission.assigner import Assignment
from nexus.admission.capacity import ShardLoad
from nexus.admission.decide import Round
from nexus.admission.explanations import verdicts_of
from nexus.admission.lanes import Lane, Waiting
from nexus.admission.queues import QueueLoad, limits_of
from nexus.admission.reasons import wait_of
from nexus.admission.shares import Deficits
from nexus.admission.snapshot import FleetSnapshot, Reservations, capacity_of
from nexus.placement import Demand
from nexus.placement.engine import Engine
from nexus.placement.plugins import Policy
from nexus.runs.text.placements import NodeVerdict, ShardVerdict
from nexus.simulator.backlog import Backlog
from nexus.simulator.fleet import Fleet
from nexus.simulator.nodes import Nodes
from nexus.simulator.timeline import SLOTS, Timeline
from nexus.simulator.workload import Arrival
from nexus.templates.models import QueueSpec

MAX_REASONS = 12


class Placing(Struct):
    started_at: float
    shard: str
    node: str | None


class Story(Struct):
    """How one run was decided."""

    waits: list[tuple[float, str]] = []  # Each reason comes with the time from which it held.
    decided_at: float | None = None
    shards: list[ShardVerdict] = []
    scorers: list[str] = []
    # These are the chosen shard's nodes, as judged by whoever chose among them, with the best first.
    nodes: list[NodeVerdict] = []


class Outcome(Struct):
    placings: list[Placing | None]  # These are in the order of the runs.
    stranded: dict[int, str]  # This says why each run without a placing never started.
    timeline: Timeline
    story: Story


class _Event(IntEnum):
    END = 0
    START = 1
    ARRIVAL = 2


class Replay:
    def __init__(
        self,
        fleet: Fleet,
        queues: Mapping[str, QueueSpec],
        runs: Sequence[Arrival],
        load_policy: Callable[[], Policy],
        *,
        seed: int,
        is_extender: bool = False,
        explained: int | None = None,
    ) -> None:
        """`is_extender` lets the policy choose nodes too. Otherwise kube-scheduler's defaults do."""
        self._runs, self._patience = runs, fleet.reserve_after_seconds
        self._is_extender, self._explained = is_extender, explained
        self._loads = {shard.name: ShardLoad(shard.terms) for shard in fleet.shards}
        self._queues = {run.demand.queue: QueueLoad(run.demand.queue) for run in runs}
        self._queues |= {name: QueueLoad(name, spec.weight, limits_of(spec)) for name, spec in queues.items()}
        # Plugins may have state, and asking them for a reason must change no decision.
        self._nodes = Nodes(fleet, seed, load_policy(), None if explained is None else load_policy())
        self._outcome = Outcome([None] * len(runs), {}, Timeline(self._nodes.usable), Story())
        self._events = [(run.at, _Event.ARRIVAL, index) for index, run in enumerate(runs)]
        self._backlog, self._deficits, self._reservations = Backlog(), Deficits(), Reservations()
        self._holding: dict[int, Assignment] = {}
        self._unfinished_children: Counter[int] = Counter()
        self._busy: Counter[str] = Counter()
        self._now = 0.0
        self._is_round_due = False  # No round is due after an event that can let no run start.

    def play(self, on_progress: Callable[[int], None] = lambda _: None) -> Outcome:
        """Play the whole workload. `on_progress` is told how many runs have ended."""
        events, ended = self._events, 0
        while events:
            self._now = events[0][0]
            self._nodes.set_clock(self._now)
            while events and events[0][0] == self._now:
                _, event, index = heapq.heappop(events)
                (self._end, self._start, self._arrive)[event](index)
                ended += event is _Event.END
            while self._is_round_due and self._backlog.runs:
                self._decide()
            snapshot = self._snapshot(self._nodes.for_reasons)
            if self._explained in self._backlog.runs:
                self._note_wait(self._explained, snapshot)
            self._outcome.timeline.record(snapshot, self._backlog.by_queue, self._busy)
            on_progress(ended)
        self._outcome.stranded = {index: self._reason(index, snapshot) for index in self._backlog.runs}
        return self._outcome

    def _arrive(self, index: int) -> None:
        run, demand = self._runs[index], self._runs[index].demand
        if run.parent is not None:
            self._unfinished_children[run.parent] += 1
            if parent := self._outcome.placings[run.parent]:
                demand = structs.replace(demand, parent_shard=parent.shard)
        self._backlog.add(Waiting(index, run.priority, run.at, demand), run.depth)
        self._is_round_due = self._is_round_due or run.parent is not None or self._fits(demand)

    def _fits(self, demand: Demand) -> bool:
        return any(each.best for each in self._nodes.engine.score_shards(demand, self._loads))

    def _decide(self) -> None:
        self._note_lenders()
        found_further: set[int] = set()

        def look_further(lane: Lane, behind: Waiting) -> Iterator[Waiting]:
            for run in self._backlog.fitting_behind(lane, behind, self._fits):
                found_further.add(run.seq)
                yield run

        snapshot, admitted = self._snapshot(self._nodes.engine), []
        this_round = Round(snapshot, self._deficits, self._patience, look_further, explains_all=True)
        for assignment in this_round.admit(self._backlog.lanes):
            self._launch(assignment)
            admitted.append(assignment.run_seq)
        self._reservations = this_round.close()
        for index in admitted:
            self._backlog.remove(index)
        self._is_round_due = not found_further.isdisjoint(admitted)

    def _launch(self, assignment: Assignment) -> None:
        index, shard = assignment.run_seq, assignment.shard
        run, demand = self._runs[index], self._backlog.runs[index][1].demand
        node = assignment.node and self._nodes.bind(demand, shard, is_extender=self._is_extender)
        if index == self._explained:
            self._note_decision(assignment, demand, node)
        self._holding[index] = assignment
        self._outcome.placings[index] = placing = Placing(self._now + run.startup, shard, node)
        self._occupy(placing, demand, +1)
        heapq.heappush(self._events, (placing.started_at, _Event.START, index))

    def _start(self, index: int) -> None:
        assignment = self._holding[index]
        if not (load := self._loads[assignment.shard]).terms.is_local:
            self._is_round_due |= load.held.total() * 2 >= load.terms.limit
            load.held[assignment.shape] -= 1
        heapq.heappush(self._events, (self._now + self._runs[index].duration, _Event.END, index))

    def _end(self, index: int) -> None:
        run, assignment, placing = self._runs[index], self._holding.pop(index), self._outcome.placings[index]
        assert placing
        self._is_round_due = True
        if (load := self._loads[assignment.shard]).terms.is_local:
            load.held[assignment.shape] -= 1
        self._queues[assignment.queue].used.subtract(assignment.requests)
        self._occupy(placing, run.demand, -1)
        if run.parent is not None:
            self._unfinished_children[run.parent] -= 1
            if not self._unfinished_children[run.parent]:
                del self._unfinished_children[run.parent]

    def _occupy(self, placing: Placing, demand: Demand, sign: int) -> None:
        if placing.node:
            self._nodes.occupy(placing.shard, placing.node, demand, is_leaving=sign < 0)
            self._busy.update({name: sign * amount for name, amount in demand.requests.items()})
        self._busy[SLOTS] += sign * self._loads[placing.shard].terms.is_local

    def _note_lenders(self) -> None:
        for load in self._loads.values():
            load.lenders = []
        for queue in self._queues.values():
            queue.lenders = []
        for index in self._unfinished_children.keys() & self._holding.keys():
            assignment, depth = self._holding[index], self._runs[index].depth
            self._loads[assignment.shard].lenders.append(depth)
            self._queues[assignment.queue].lenders.append((depth, assignment.requests))

    def _snapshot(self, engine: Engine) -> FleetSnapshot:
        capacity = capacity_of(self._nodes.sizes, self._queues.values())
        return FleetSnapshot(
            self._now, list(self._loads.values()), self._queues, engine, capacity, self._reservations
        )

    def _reason(self, index: int, snapshot: FleetSnapshot) -> str:
        lane, run = self._backlog.runs[index]
        return wait_of(index, lane, run.demand, snapshot).reason(lane.queue)

    def _note_wait(self, index: int, snapshot: FleetSnapshot) -> None:
        """Record why the run waits. The first few reasons are kept, and the latest."""
        waits, reason = self._outcome.story.waits, self._reason(index, snapshot)
        if not waits or waits[-1][1] != reason:
            waits[MAX_REASONS - 1 :] = [(self._now, reason)]

    def _note_decision(self, assignment: Assignment, demand: Demand, node: str | None) -> None:
        story, shard = self._outcome.story, assignment.shard
        story.decided_at, story.shards = self._now, verdicts_of(assignment.explanation, shard)
        if node:
            chooser = self._nodes.engine if self._is_extender else self._nodes.kube_scheduler
            story.scorers = [each.name for each in chooser.policy.scorers]
            nodes = chooser.examine(demand, [shard])[shard]
            story.nodes = sorted(
                nodes, key=lambda each: (each.name != node, bool(each.rejection), -each.total)
            )
