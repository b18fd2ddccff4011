"""Keeps each pool at the size that its runs need. It runs after each round, which it may give more to do."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from nexus.admission import giving_way
from nexus.admission.giving_way import Contender, PlacedRunner
from nexus.admission.lanes import Lane
from nexus.admission.pools import MAX_FAILURES, Backlog, Pool, Runner, RunnerState, change_in_size
from nexus.admission.snapshot import FleetSnapshot
from nexus.dispatcher.preemption import preempt_within_pool
from nexus.dispatcher.runner_health import RunnerHealth
from nexus.runs.ids import run_ids
from nexus.runs.records import Blob
from nexus.runtime.context import AT_ONCE, Context, Pause
from nexus.runtime.snapshots import SnapshotReader
from nexus.store.database import Transaction
from nexus.store.queries import pools, waiting
from nexus.store.queries.fleet import queues
from nexus.store.queries.relations.memos import Memo
from nexus.store.queries.work import job_results
from nexus.store.transitions import pools as transitions
from nexus.store.transitions.accept import NewRun
from nexus.store.transitions.finish import finish
from nexus.templates.jobs.runners import runner_configuration
from nexus.templates.models import Runners

# An exchange does not notify the dispatcher, which therefore polls while a pool may have to grow or give way.
LOOK_SECONDS = 0.25
MAX_SHARE_OF_TIME = 0.1
MAX_CONTENDERS = 20
MAX_NEW_RUNNERS = 500
FAILING_BATCH = 1000
# A pool that has given way is not topped up to its `min` for this long, or it would take the room back.
STAY_COLD_SECONDS = 60


@dataclass
class _State:
    pool: Pool
    limits: Runners
    backlog: Backlog
    runners: list[Runner]

    def in_state(self, state: RunnerState) -> list[Runner]:
        return [runner for runner in self.runners if runner.state is state]


class PoolManager:
    def __init__(self, context: Context, snapshots: SnapshotReader) -> None:
        self._context = context
        self._snapshots = snapshots
        self._health = RunnerHealth(context)
        self._ids = run_ids()
        self._gave_way_at: dict[str, float] = {}
        self._rest_until = -math.inf

    def step(self, lanes: Sequence[Lane], snapshot: FleetSnapshot | None, nominees: Collection[int]) -> Pause:
        """`lanes` had runs before the round, and `snapshot` is the round's, if there was one.

        `nominees` has the `seq` of each run for which a preemption is making room.
        """
        context, began_at = self._context, time.thread_time()
        if (rest := self._rest_until - context.database.clock()) > 0:
            return rest
        if not (states := self._read(lanes)):
            return None
        has_changed = self._health.tend([(each.pool, each.runners) for each in states.values()])
        if has_changed:
            states = self._read(lanes)
        self._dismiss_outdated(states)
        placed_runners = self._placed_runners(states)
        contenders = self._contenders(states, lanes, nominees) if placed_runners else []
        contenders = [
            each for each in contenders if any(one.runner.pool_id != each.pool_id for one in placed_runners)
        ]
        yielding = self._give_way(contenders, placed_runners, snapshot) if contenders else set()
        for state in states.values():
            with context.quarantine.guard("pools", state.pool.id):
                has_changed |= self._resize(state, states, is_yielding=state.pool.id in yielding)
        if with_work := [
            key for key, each in states.items() if each.backlog.count and each.in_state(RunnerState.IDLE)
        ]:
            context.notifier.wake(with_work)
        # Only a look at very many pools or runners takes long enough for this rest to matter.
        if (rest := (time.thread_time() - began_at) / MAX_SHARE_OF_TIME) > 4 * LOOK_SECONDS:
            self._rest_until = context.database.clock() + rest
        may_grow = any(each.backlog.count and len(each.runners) < each.limits.max for each in states.values())
        return AT_ONCE if has_changed else LOOK_SECONDS if contenders or may_grow else None

    def _read(self, lanes: Sequence[Lane]) -> dict[str, _State]:
        context = self._context
        known = context.database.read(pools.all_pools)
        for lane in lanes:
            if lane.pool and lane.pool not in known and (new := context.database.read(pools.new_pool, lane)):
                context.write(transitions.open_pool, new)
                # The template may have changed, which the idle runners of its other pools learn by calling.
                older = [each.id for each in known.values() if each.algorithm == new.algorithm]
                if older:
                    context.notifier.wake(
                        [each.id for each in context.database.read(pools.runners_of, older)]
                    )
                known[new.id] = new
        readable = [
            each for each in known.values() if context.is_readable(each.configuration_id, each.lane.queue)
        ]
        limits = {
            each.id: context.configuration(each.configuration_id).spec.dispatch.pool for each in readable
        }
        return context.database.read(_states, readable, limits) if readable else {}

    def _dismiss_outdated(self, states: Mapping[str, _State]) -> None:
        reasons = {
            runner.id: "a file or a Secret that its runs read has changed"
            for state in states.values()
            if not state.backlog.count and _is_superseded(state, states)
            for runner in state.runners
            if runner.state is not RunnerState.EXITING
        }
        if reasons:
            self._context.write(transitions.dismiss, reasons)

    def _placed_runners(self, states: Mapping[str, _State]) -> list[PlacedRunner]:
        return [
            PlacedRunner(runner, demand.forms[runner.run.attempt.constraints.has_fallen_back], state.backlog)
            for state in states.values()
            for runner in state.runners
            if runner.shard and runner.run.attempt
            for demand in [self._context.demand(runner.run.configuration_id, runner.run.queue, None)]
        ]

    def _give_way(
        self,
        contenders: Sequence[Contender],
        placed_runners: list[PlacedRunner],
        snapshot: FleetSnapshot | None,
    ) -> set[str]:
        """Dismiss the runners that are in the way of waiting runs. Return the pools that must not grow."""
        context = self._context
        snapshot = snapshot or self._snapshots.snapshot({contender.lane for contender in contenders})
        reasons, yielding = {}, set()
        for contender in contenders[:MAX_CONTENDERS]:
            for placed in giving_way.in_the_way(contender, placed_runners, snapshot):
                placed_runners.remove(placed)
                self._gave_way_at[placed.runner.pool_id] = snapshot.now
                yielding |= set() if contender.pending_on else {placed.runner.pool_id}
                if placed.runner.state is not RunnerState.EXITING:
                    reasons[placed.runner.id] = "another run is owed its room"
        if reasons:
            context.write(transitions.dismiss, reasons)
        return yielding

    def _contenders(
        self, states: Mapping[str, _State], lanes: Sequence[Lane], nominees: Collection[int]
    ) -> list[Contender]:
        """Return the runs that are first in line for room. A runner is one only if its pool has work."""
        context, read, contenders = self._context, self._context.database.read, []
        of_jobs = [lane for lane in lanes if not (lane.pool or lane.is_of_runners)]
        for lane, page in (read(waiting.first_pages, of_jobs, 1) if of_jobs else {}).items():
            for entry in page:
                if entry.seq not in nominees and context.is_readable(entry.configuration_id, lane.queue):
                    demand = context.demand(entry.configuration_id, lane.queue, None)
                    contenders.append(Contender(lane, demand, -entry.rank, entry.seq))
        for pool_id, state in states.items():
            waiting_runners = state.in_state(RunnerState.WAITING) if state.backlog.count else []
            for runner in (each for each in waiting_runners[:1] if each.run.seq not in nominees):
                run, backlog = runner.run, state.backlog
                lane = Lane.of(run.queue, context.configuration(run.configuration_id), run.depth)
                demand = context.demand(run.configuration_id, run.queue, None)
                contenders.append(Contender(lane, demand, backlog.priority, backlog.seq, pool_id))
        for each in read(pools.pending, MAX_CONTENDERS):
            of_pool = states.get(each.runner_of or "")
            if context.is_readable(each.configuration_id, each.queue) and (
                not of_pool or of_pool.backlog.count
            ):
                lane = Lane.of(each.queue, context.configuration(each.configuration_id), each.depth)
                demand = context.demand(each.configuration_id, each.queue, None)
                place = (of_pool.backlog.priority, of_pool.backlog.seq) if of_pool else (-each.rank, each.seq)
                contenders.append(Contender(lane, demand, *place, each.runner_of, each.shard))
        # Each queue's first contender comes before any queue's second, since only so many are looked at.
        by_queue: dict[str, list[Contender]] = defaultdict(list)
        for contender in sorted(contenders, key=lambda each: (-each.priority, each.seq)):
            by_queue[contender.lane.queue].append(contender)
        ranked = (
            (place, contender) for of_queue in by_queue.values() for place, contender in enumerate(of_queue)
        )
        return [contender for _, contender in sorted(ranked, key=lambda pair: pair[0])]

    def _resize(self, state: _State, states: Mapping[str, _State], *, is_yielding: bool) -> bool:
        """Return whether there is more to do at once."""
        context, pool, now = self._context, state.pool, self._context.database.clock()
        wants_warmth = pool.keeps_warm and bool(state.limits.min) and not _is_superseded(state, states)
        if pool.failures >= MAX_FAILURES and all(each.is_stuck(now) for each in state.runners):
            context.write(_give_up, pool)
            return True
        if not (state.runners or state.backlog.count or wants_warmth):
            context.write(transitions.close_pool, pool.id)
            self._gave_way_at.pop(pool.id, None)
            return False
        queued = state.in_state(RunnerState.WAITING)
        is_preemptible = context.configuration(pool.configuration_id).spec.dispatch.preemptible
        if (
            is_preemptible
            and state.backlog.count
            and len(state.in_state(RunnerState.BUSY)) >= state.limits.max
        ):
            preempt_within_pool(context, pool, state.runners)
        is_kept_warm = wants_warmth and now > self._gave_way_at.get(pool.id, -math.inf) + STAY_COLD_SECONDS
        change = change_in_size(
            pool, state.limits, state.backlog, state.runners, now, is_kept_warm=is_kept_warm
        )
        change = -len(queued) if is_yielding else change
        if change < 0:
            context.write(transitions.dismiss, {runner.id: "it is not needed" for runner in queued[change:]})
        elif change > 0:
            self._add_runners(state, min(change, MAX_NEW_RUNNERS))
        elif lagging := [each.id for each in queued if each.run.priority != state.backlog.priority]:
            context.write(transitions.reprioritise, lagging, state.backlog.priority)
        return change > 0

    def _add_runners(self, state: _State, count: int) -> None:
        """The ids are chosen before the transaction, which is repeated if the reply to its commit is lost."""
        pool, of_runs = state.pool, self._context.configuration(state.pool.configuration_id)
        configuration, lane = runner_configuration(of_runs), pool.lane
        new = [
            NewRun(
                id=next(self._ids),
                configuration=configuration,
                payload=Blob(2, b"{}"),
                content_hash="",
                queue=lane.queue,
                lane=Lane.of(lane.queue, configuration, lane.depth).key,
                received_at=self._context.database.clock(),
                received_by_host="",
                priority=state.backlog.priority,
                depth=lane.depth,
                submitted_by=pool.submitted_by,
                delegated_grants=pool.delegated_grants,
                # The launcher removes this key if its shard has other files or Secrets than the runs saw.
                memo=Memo(pool.sources_key, None) if pool.sources_key else None,
                remark=f"It is a runner of pool {pool.id}.",
                runner_of=pool.id,
            )
            for _ in range(count)
        ]
        self._context.write(transitions.add_runners, new, of_runs)


def _states(
    tx: Transaction, known: Sequence[Pool], limits: Mapping[str, Runners | None]
) -> dict[str, _State]:
    """The runs of a paused queue are no reason to have runners, so they do not count as a backlog."""
    paused = {name for name, queue in queues.idle_loads(tx).items() if queue.is_paused}
    # The runners are read first. Otherwise a run that is taken between the reads would count as waiting while
    # its runner counts as busy, and the pool would grow for nothing.
    runners = defaultdict(list)
    for runner in pools.runners_of(tx):
        runners[runner.pool_id].append(runner)
    return {
        pool.id: _State(
            pool,
            of_pool,
            Backlog() if pool.lane.queue in paused else pools.backlog(tx, pool.lane, of_pool.max),
            runners[pool.id],
        )
        for pool in known
        if (of_pool := limits[pool.id])
    }


def _is_superseded(state: _State, states: Mapping[str, _State]) -> bool:
    pool = state.pool
    return bool(pool.sources_key) and any(pool.is_superseded_by(other.pool) for other in states.values())


def _give_up(tx: Transaction, pool: Pool) -> None:
    """Fail the runs that were waiting when the pool's last runner failed. Later ones get new runners."""
    failing = waiting.arrived_before(
        tx, pool.lane, math.nextafter(pool.failed_at or 0, math.inf), FAILING_BATCH
    )
    finish(tx, dict.fromkeys(failing, job_results.decode(pool.failure)), runner_id=pool.id)
    if len(failing) < FAILING_BATCH:
        transitions.change_pool(tx, pool.id, failures=0, failure=None, keeps_warm=False)
