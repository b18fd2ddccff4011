"""Says what unfinished runs wait for, from the same kind of snapshot as the dispatcher decides by."""

import threading
from collections.abc import Sequence

from msgspec import Struct, structs

from nexus.access.rights import ANYONE, Caller
from nexus.admission.assigner import Explanation
from nexus.admission.estimates import ordinal, roughly, seconds_to_start
from nexus.admission.lanes import Lane, parse_lane
from nexus.admission.pools import RunnerState
from nexus.admission.reasons import Wait, reason_on_shard, runs_in_words, wait_in_pool, wait_of
from nexus.admission.snapshot import FleetSnapshot
from nexus.runs.jobs import LACK_OF_ROOM
from nexus.runs.records import Run
from nexus.runs.stages import UNDER_WAY
from nexus.runtime.context import Context
from nexus.runtime.snapshots import SnapshotReader
from nexus.store.database import Transaction
from nexus.store.queries import pools, waiting
from nexus.store.queries.fleet import queues
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.runs import attempts_of
from nexus.store.queries.work import gates, job_results, victims

UNREADABLE = (
    "Its stored configuration cannot be read, and the server's log says why. "
    "It goes on when that is mended, or you can cancel it."
)


class Answer(Struct, frozen=True):
    text: str
    wait: Wait | None = None
    position: int | None = None
    seconds_to_start: float | None = None
    placement: Explanation | None = None


class Explainer:
    def __init__(self, context: Context, snapshots: SnapshotReader) -> None:
        self._context = context
        self._snapshots = snapshots
        self._lock = threading.Lock()
        self._with_lingering: FleetSnapshot | None = None  # The snapshot whose lingering runs were read.

    def reasons(self, runs: Sequence[Run], reader: Caller = ANYONE) -> list[str | None]:
        """One sentence for each run on what it is doing or waiting for, or None if it has finished."""
        unreadable = {run.id: UNREADABLE for run in runs if self._is_unreadable(run)}
        rest = [run for run in runs if run.id not in unreadable]
        waits, others = (
            self._waits(rest, reader),
            self._on_shards(rest, reader) | self._gated(rest) | unreadable,
        )
        return [waits[run.id].reason(run.queue) if run.id in waits else others.get(run.id) for run in runs]

    def why(self, run: Run, reader: Caller = ANYONE) -> Answer:
        answer = self._answer(run, reader)
        remarks = [] if run.stage.is_final else self._context.database.read(_preemptions, run)
        return structs.replace(answer, text=" ".join([answer.text, *remarks]))

    def _answer(self, run: Run, reader: Caller) -> Answer:
        database = self._context.database
        if not run.lane or self._is_unreadable(run):
            placement = database.read(waiting.explanation, run.attempt.id) if run.attempt else None
            ending = f"It ended {run.stage}. {run.failure_cause or ''}".rstrip()
            return Answer(self.reasons([run], reader)[0] or ending, placement=placement)
        sees_queue, wait = reader.reads_all_of(run.queue), self._waits([run], reader)[run.id]
        position = database.read(waiting.position, run, None if sees_queue else reader)
        is_counted = position <= waiting.MAX_POSITION
        has_basis = wait.will_pass and is_counted and sees_queue
        seconds = database.read(_estimate, run.queue, position) if has_basis else None
        place = ordinal(position) if is_counted else f"Behind more than {waiting.MAX_POSITION:,} runs"
        place += "" if sees_queue else " among the runs that you may read"
        clauses = [
            f"{place} in {'its pool, in ' * bool(parse_lane(run.lane).pool)}queue {run.queue}"
            + (f", which {wait.queue}" if wait.queue else ""),
            *wait.clauses(),
        ]
        if seconds is not None:
            clauses.append(f"likely start in about {roughly(seconds)}")
        return Answer("; ".join(clauses) + ".", wait, position if is_counted else None, seconds)

    def _is_unreadable(self, run: Run) -> bool:
        return not (run.stage.is_final or self._context.is_readable(run.configuration_id, run.queue))

    def _gated(self, runs: Sequence[Run]) -> dict[str, str]:
        gated = [run for run in runs if run.gated_lane]
        return self._context.database.read(gates.reasons, gated) if gated else {}

    def _waits(self, runs: Sequence[Run], reader: Caller) -> dict[str, Wait]:
        lanes = {run.id: parse_lane(run.lane) for run in runs if run.lane}
        pooled = {lanes[run.id]: run for run in runs if run.id in lanes and lanes[run.id].pool}
        of_pools = {lane: self._wait_in_pool(lane, run, reader) for lane, run in pooled.items()}
        by_run = {run_id: of_pools[lane] for run_id, lane in lanes.items() if lane in of_pools}
        if not (lanes := {run_id: lane for run_id, lane in lanes.items() if lane not in of_pools}):
            return by_run
        known = dict[tuple[Lane, str, int], Wait]()
        with self._lock:
            snapshot = self._snapshots.snapshot(set(lanes.values()))
            if reader.reads_all_runs and snapshot is not self._with_lingering:
                self._context.database.read(shard_queries.note_lingering, snapshot.shards)
                self._with_lingering = snapshot
            favoured = {*snapshot.reservations.shards.values(), *snapshot.reservations.quotas.values()}
            for run in runs:
                if lane := lanes.get(run.id):
                    kind = lane, run.configuration_id, run.seq if run.seq in favoured else 0
                    if kind not in known:
                        demand = self._context.demand(run.configuration_id, run.queue, None)
                        known[kind] = wait_of(
                            run.seq, lane, demand, snapshot, tells_counts=reader.reads_all_runs
                        )
                    by_run[run.id] = known[kind]
        return by_run

    def _wait_in_pool(self, lane: Lane, run: Run, reader: Caller) -> Wait:
        read, pool_id = self._context.database.read, str(lane.pool)
        runners, pool = read(pools.runners_of, [pool_id]), read(pools.get, [pool_id]).get(pool_id)
        coming = [
            each.run
            for state in (RunnerState.STARTING, RunnerState.WAITING)
            for each in runners
            if each.state is state
        ]
        configuration = self._context.configuration(run.configuration_id)
        limits, of_next = configuration.spec.dispatch.pool, next(iter(self.reasons(coming[:1], reader)), None)
        if (
            configuration.requirements
            and coming
            and any(each.id == coming[0].id and each.heard_at for each in runners)
        ):
            of_next = f"it is installing the requirements: see `nexus logs {coming[0].id}`"
        return wait_in_pool(
            runners,
            limits.max if limits else 0,
            read(queues.idle_loads).get(run.queue),
            of_next,
            job_results.decode(pool.failure).cause if pool and pool.failure else None,
        )

    def _on_shards(self, runs: Sequence[Run], reader: Caller) -> dict[str, str]:
        context = self._context
        placed = [(run, run.attempt) for run in runs if run.attempt and not (run.lane or run.stage.is_final)]
        if any(run.depth and attempt.reason_code in LACK_OF_ROOM for run, attempt in placed):
            # Telling whether a child is deadlocked with its parents is the only use of counts here.
            with self._lock:
                loads = self._snapshots.snapshot((), with_lenders=True).shards
        else:
            loads = context.database.read(shard_queries.idle_loads) if placed else []
        by_name = {load.terms.name: load for load in loads}
        return {
            run.id: reason_on_shard(
                attempt,
                run.depth,
                context.configuration(run.configuration_id),
                by_name.get(attempt.shard),
                tells_counts=reader.reads_all_runs,
            )
            for run, attempt in placed
        }


def _preemptions(tx: Transaction, run: Run) -> list[str]:
    """Name the runs that were preempted for this one, and say why this one was last stopped."""
    remarks, stopping = [], victims.preempted_for(tx, run.id)
    if stopping:
        plan = ", and gets that room when it is free" if run.lane and any(stopping.values()) else ""
        remarks.append(f"It preempted {runs_in_words(list(stopping))}{plan}.")
    attempts = attempts_of(tx, run) if run.attempt else []
    if stopped := [each for each in attempts if each.interruption and each.state not in UNDER_WAY]:
        remarks.append(f"Attempt {stopped[-1].id.number} was stopped: {stopped[-1].interruption}.")
    return remarks


def _estimate(tx: Transaction, queue: str, position: int) -> float | None:
    heads = waiting.first_pages(tx, [lane for lane in waiting.lanes(tx) if lane.queue == queue], 1)
    since = min((head.received_at for page in heads.values() for head in page), default=tx.now)
    return seconds_to_start(position, waiting.recent_starts(tx, queue), since, tx.now)
