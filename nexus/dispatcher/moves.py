"""Relocate: take runs off a shard that is lost, drained or has no room for them after all."""

from collections.abc import Iterator
from functools import partial

from msgspec import structs

from nexus.admission.assigner import Assigner, Assignment
from nexus.admission.capacity import ShardLoad
from nexus.admission.lanes import Lane
from nexus.admission.moves import MoveReason, Placed, Timing, reason_to_move, retry_budget_after
from nexus.admission.snapshot import FleetSnapshot
from nexus.placement import Demand
from nexus.runs.jobs import Reason
from nexus.runtime.context import Context
from nexus.store.database import Transaction
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.work import moves, victims
from nexus.store.transitions.attempts.interrupt import Interruption, interrupt
from nexus.store.transitions.attempts.requeue import Withdrawal
from nexus.templates.tiers import EXCLUSIVE_CPUS

# Without an assignment, the run goes back to wait in its queue.
Move = tuple[Withdrawal, Assignment | None]


class Relocator:
    """Finds the runs that should move, now and then, since that is costly. A round places them first."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._began_at = context.database.clock()
        self._movers: dict[Placed, Lane] = {}

    @property
    def lanes(self) -> set[Lane]:
        return set(self._movers.values())

    def look(self) -> None:
        loads, suspects, blocking = self._context.database.read(_suspects)
        now = self._context.database.clock()
        for name, load in loads.items():
            if load.cordon and load.cordon.requeues:
                _interrupt_preemptible_runs(self._context, name)
        self._movers = {}
        for attempt in suspects:
            if (
                attempt.shard in loads
                and self._context.is_readable(attempt.configuration_id, attempt.queue)
                and self._reason_to_move(attempt, loads[attempt.shard], now)
            ):
                lane = self._lane_of(attempt)
                if narrowed := _without(lane, blocking[attempt.run_seq], loads):
                    self._movers[attempt] = narrowed
                elif not attempt.is_blocked or loads[attempt.shard].cordon or loads[attempt.shard].problem:
                    self._movers[attempt] = lane

    def moves(self, snapshot: FleetSnapshot, assigner: Assigner) -> Iterator[Move]:
        loads = {load.terms.name: load for load in snapshot.shards}
        without_room = set()
        for attempt, lane in list(self._movers.items()):
            load = loads.get(attempt.shard)
            if not (load and (move_reason := self._reason_to_move(attempt, load, snapshot.now))):
                continue
            kind, assignment = (lane, attempt.configuration_id, attempt.shard), None
            demand = self._context.demand(attempt.configuration_id, attempt.queue, attempt.parent_shard)
            # Unless its shard is lost, the run avoids shards where many runs of its shape are pending.
            offer_for = partial(assigner.offer, lane, may_crowd=bool(load.problem), besides=attempt.shard)
            may_leave = move_reason.is_urgent or (
                not load.problem and _is_better_off_queued(attempt, lane, demand, assigner)
            )
            if demand.fallback or EXCLUSIVE_CPUS in demand.requests:
                # Other nodes or another tier of the same shard may do, perhaps under another quota.
                # So the run goes back to its queue, and a round decides.
                may_leave |= (attempt.is_stuck and not load.problem) or any(map(offer_for, demand.forms))
            elif kind not in without_room and (offer := offer_for(demand)):
                assignment = assigner.accept(offer, lane, attempt.run_seq, demand, attempt.configuration_id)
            else:
                without_room.add(kind)
            if assignment or may_leave:
                del self._movers[attempt]
                spec = self._context.configuration(attempt.configuration_id).spec
                retry_budget = retry_budget_after(attempt, load, spec, snapshot.now)
                pause = 0 if assignment else move_reason.pause
                yield Withdrawal(attempt, lane.key, retry_budget, move_reason.text, pause), assignment

    def _reason_to_move(self, attempt: Placed, load: ShardLoad, now: float) -> MoveReason | None:
        return reason_to_move(
            attempt,
            load,
            self._context.configuration(attempt.configuration_id),
            Timing(now, self._began_at, self._context.periods.move_after),
            is_watched=load.problem not in (shard_queries.UNSERVED, shard_queries.NOT_YET_HEARD_FROM),
        )

    def _lane_of(self, attempt: Placed) -> Lane:
        configuration = self._context.configuration(attempt.configuration_id)
        if configuration.needs_id:
            self._context.known_needs[configuration.needs_id] = configuration.needs
        return Lane.of(attempt.queue, configuration, attempt.depth)


def _interrupt_preemptible_runs(context: Context, shard: str) -> None:
    """Interrupt the preemptible runs of a shard that is being drained."""
    wanted = [
        Interruption(each.attempt, f"shard {shard} is being drained", configuration.grace_seconds)
        for each in context.database.read(victims.at_work_on, shard)
        if context.is_readable(each.configuration_id, each.queue)
        and (configuration := context.configuration(each.configuration_id)).spec.dispatch.preemptible
    ]
    if wanted:
        context.write(interrupt, wanted)


def _without(lane: Lane, blocking: set[str], loads: dict[str, ShardLoad]) -> Lane | None:
    """Return the lane for a run that is not to return to those shards, or None if it has no other shard."""
    if not blocking:
        return lane
    others = tuple(name for name in lane.shards or loads if name not in blocking)
    return structs.replace(lane, shards=others) if others else None


def _is_better_off_queued(attempt: Placed, lane: Lane, demand: Demand, assigner: Assigner) -> bool:
    """Return whether the run should give up its place even though no other shard has room just now."""
    if attempt.is_blocked:
        return any(assigner.has_home(lane, each) for each in demand.forms)
    # It was sent while the shard's nodes were others, or were not known.
    return attempt.reason_code == Reason.UNSCHEDULABLE and not assigner.could_hold(attempt.shard, demand)


def _suspects(tx: Transaction) -> tuple[dict[str, ShardLoad], list[Placed], dict[int, set[str]]]:
    loads = {load.terms.name: load for load in shard_queries.idle_loads(tx)}
    lost = [name for name, load in loads.items() if load.problem]
    draining = [name for name, load in loads.items() if load.cordon and load.cordon.is_draining]
    suspects = moves.in_difficulty(tx, lost, draining)
    return loads, suspects, moves.blocking_shards(tx, [each.run_seq for each in suspects])
