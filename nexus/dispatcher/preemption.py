"""Preempt: choose victims during a round, store the choice, and keep their room for the runs that get it."""

import math
import time
from collections import Counter
from collections.abc import Sequence

from nexus.admission.capacity import ShardLoad
from nexus.admission.lanes import Lane, Waiting, parse_lane
from nexus.admission.pools import Pool, Runner, RunnerState
from nexus.admission.preemption import (
    Grounds,
    Nomination,
    Preemption,
    has_made_progress,
    may_have_grounds,
    plan_preemption,
)
from nexus.admission.snapshot import FleetSnapshot
from nexus.dispatcher.occupants import Census, may_be_stopped, work_since
from nexus.placement import Demand
from nexus.runtime.context import Context
from nexus.store.queries import pools, runs
from nexus.store.queries.work import victims
from nexus.store.queries.work.victims import Holder, StoredNomination
from nexus.store.transitions.attempts.interrupt import Eviction, Interruption, evict

# Once its victims have stopped, a run has this long to be seen to fit. After that it may preempt again.
SETTLING_SECONDS = 5
# Searches that find nothing take at most this part of the dispatcher's time, unless they are very short.
MAX_SHARE_OF_TIME, SHORT_SEARCH_SECONDS = 0.1, 0.02


class FleetPreemptor:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._nominations: list[Nomination] = []
        self._may_have_nominations = True  # The last holder of the lease may have left some.
        self._ready_since: dict[StoredNomination, float] = {}
        self._snapshot: FleetSnapshot | None = None
        self._counted_at = -math.inf
        self._lowest: dict[str, int] | None = None
        self._census: Census | None = None
        self._search_again_at: dict[tuple[Lane, int], float] = {}
        self._for_runners: dict[int, str] = {}  # By a waiting runner's `seq`: the run that it is to take.

    @property
    def nominees(self) -> set[int]:
        return {each.run.seq for each in self._nominations}

    def read_nominations(self) -> list[Nomination]:
        """Call this before the snapshot is taken, so that a victim that has stopped is not counted in it."""
        self._nominations = self._current_nominations() if self._may_have_nominations else []
        self._may_have_nominations = bool(self._nominations)
        return self._nominations

    def begin_round(self, snapshot: FleetSnapshot) -> None:
        if snapshot is not self._snapshot:
            self._snapshot, self._counted_at, self._lowest, self._census = snapshot, snapshot.now, None, None
        self._search_again_at = {kind: at for kind, at in self._search_again_at.items() if at > snapshot.now}
        self._for_runners = {}

    def may_serve(self, queue: str, priority: float = math.inf) -> bool:
        assert self._snapshot
        if self._lowest is None:
            self._lowest = self._context.database.read(victims.lowest_priorities)
        return bool(self._lowest) and may_have_grounds(self._snapshot, queue, priority, self._lowest)

    def plan(self, lane: Lane, run: Waiting, demand: Demand, loads: Sequence[ShardLoad]) -> Preemption | None:
        snapshot, kind = self._snapshot, (lane, run.priority)
        assert snapshot
        if kind in self._search_again_at:
            return None
        census = self._census = self._census or Census(self._context, snapshot, self._counted_at)
        if lane.is_of_runners and not self._find_run_for(census, run):
            return None
        began = time.thread_time()
        found = plan_preemption(lane, run, demand, loads, census.occupants, snapshot)
        if not found and (spent := time.thread_time() - began) > SHORT_SEARCH_SECONDS:
            rest = spent * (1 + len(self._search_again_at)) / MAX_SHARE_OF_TIME
            self._search_again_at[kind] = snapshot.now + rest
        return found

    def store(self, preemptions: Sequence[Preemption]) -> bool:
        """Return whether any choice was out of date, so that another round is due."""
        context, census = self._context, self._census
        self._nominations = [*self._nominations, *(each.nomination for each in preemptions)]
        if not (census and (chosen := [each for each in preemptions if each.victims])):
            return False
        self._census = None  # It shows the victims as leaving, which is true only if the write succeeds.
        self._may_have_nominations = True
        ids = (
            context.database.read(runs.ids_of, [each.nomination.run.seq for each in chosen])
            | self._for_runners
        )
        evictions = [
            self._eviction(census, each, ids[each.nomination.run.seq])
            for each in chosen
            if each.nomination.run.seq in ids
        ]
        done: list[Eviction] = []
        context.quarantine.handle(
            "preemption",
            evictions,
            lambda each: each.run_id,
            lambda some: done.extend(context.write(evict, some)),
        )
        if len(done) == len(chosen):
            self._census = census
        return len(done) < len(evictions) and not context.quarantine.size("preemption")

    def _eviction(self, census: Census, preemption: Preemption, run_id: str) -> Eviction:
        interruptions, runners = [], []
        for victim, grounds in preemption.victims:
            runner = census.runners.get(victim.seq)
            if runner and runner.run.attempt:
                runners.append(runner.run.attempt.id)
            if not victim.is_free:
                holder = census.executing[runner.id] if runner else census.holders[victim.seq]
                interruptions.append(_preempted(self._context, holder, run_id, grounds))
        wish, now = preemption.nomination, self._context.database.clock()
        stored = StoredNomination(
            wish.run.seq, None, now, wish.shard, tuple(wish.nodes), wish.has_fallen_back
        )
        return Eviction(run_id, interruptions, runners, stored)

    def _find_run_for(self, census: Census, waiting: Waiting) -> bool:
        """A runner preempts only for a run of its priority that no other runner is about to take."""
        if (runner := census.runners.get(waiting.seq)) is None:
            return False
        if waiting.seq not in self._for_runners:
            read, coming = self._context.database.read, self.nominees
            ahead = sum(
                each.pool_id == runner.pool_id
                and (seq in coming or seq in self._for_runners or each.state in _ABOUT_TO_TAKE)
                for seq, each in census.runners.items()
            )
            for pool in read(pools.get, [runner.pool_id]).values():
                for run_id, priority in read(pools.first_waiting, pool.lane, ahead + 1)[ahead:]:
                    if priority >= waiting.priority:
                        self._for_runners[waiting.seq] = run_id
        return waiting.seq in self._for_runners

    def _current_nominations(self) -> list[Nomination]:
        context, now = self._context, self._context.database.clock()
        stopping: Counter[StoredNomination] = Counter()
        for each in context.database.read(victims.interrupted):
            if each.nomination:
                stopping[StoredNomination.decode(each.nomination)] += each.ended_at is None
        self._ready_since = {
            each: self._ready_since.get(each, now) for each in stopping if not stopping[each]
        }
        latest = {each.run_seq: each for each in sorted(stopping, key=lambda each: each.at)}
        open_ones = [
            each for each in latest.values() if now < self._ready_since.get(each, now) + SETTLING_SECONDS
        ]
        nominees = (
            context.database.read(victims.nominees, [each.run_seq for each in open_ones]) if open_ones else {}
        )
        found = []
        for stored in open_ones:
            run = nominees.get(stored.run_seq)
            if run and run.attempts == stored.attempts:
                lane = parse_lane(run.lane)
                if context.is_readable(run.configuration_id, lane.queue):
                    demand = context.demand(run.configuration_id, lane.queue, run.parent_shard)
                    waiting = Waiting(run.seq, -run.rank, run.received_at, demand, run.configuration_id)
                    place = stored.shard, stored.nodes, stored.has_fallen_back
                    found.append(Nomination(lane, waiting, *place, is_ready=not stopping[stored]))
        return found


_ABOUT_TO_TAKE = (RunnerState.STARTING, RunnerState.IDLE)


def preempt_within_pool(context: Context, pool: Pool, runners: Sequence[Runner]) -> None:
    """In a pool that may not grow, stop runs of a low priority so that their runners take higher ones."""
    read, now = context.database.read, context.database.clock()
    executing = read(victims.executing)
    held = [executing.get(each.id) for each in runners if each.state is RunnerState.BUSY]
    # A runner that is between runs, or whose run is stopping, is about to take one of those that wait.
    coming = sum(each is None or each.is_stopping for each in held)
    coming += sum(each.state in _ABOUT_TO_TAKE for each in runners)
    candidates = sorted(
        (each for each in held if each and may_be_stopped(each, now)), key=lambda each: -work_since(each)
    )
    evictions = []
    for run_id, priority in read(pools.first_waiting, pool.lane, coming + len(candidates))[coming:]:
        if victim := next((each for each in candidates if -each.rank < priority), None):
            candidates.remove(victim)
            evictions.append(Eviction(run_id, [_preempted(context, victim, run_id, Grounds.PRIORITY)]))
    if evictions:
        context.write(evict, evictions)


def _preempted(context: Context, victim: Holder, run_id: str, grounds: Grounds) -> Interruption:
    return Interruption(
        victim.attempt,
        f"it was preempted for run {run_id}, which {grounds}",
        context.configuration(victim.configuration_id).grace_seconds,
        is_counted=not has_made_progress(victim.started_at, victim.saved_at),
    )
