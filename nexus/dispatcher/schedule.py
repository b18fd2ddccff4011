"""The scheduler takes a snapshot, decides which runs may start, and stores an attempt for each.

Limits need one view, so only the holder of the dispatcher's lease decides.
It calls no shard, and therefore no shard can hold it up.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from nexus.admission.assigner import Assignment
from nexus.admission.decide import Round
from nexus.admission.lanes import Lane
from nexus.admission.preemption import Nomination
from nexus.admission.shares import Deficits
from nexus.admission.snapshot import FleetSnapshot
from nexus.dispatcher.lane_reader import LaneReader
from nexus.dispatcher.moves import Relocator
from nexus.dispatcher.pools import PoolManager
from nexus.dispatcher.preemption import FleetPreemptor
from nexus.dispatcher.timeouts import end_missing_dependencies, end_overdue
from nexus.runtime.context import AT_ONCE, Context, Pause
from nexus.runtime.snapshots import SnapshotReader
from nexus.service.reading.explain import Explainer
from nexus.store.database import Transaction
from nexus.store.queries import waiting
from nexus.store.queries.fleet import queues
from nexus.store.transitions.attempts.assign import assign
from nexus.store.transitions.attempts.requeue import Withdrawal, withdraw

T = TypeVar("T")
_Decision = tuple[Withdrawal | None, Assignment | None]

MAX_PER_ROUND = 500
MAX_ROUND_SECONDS = 1  # Slow plugins must not keep what has been decided from being launched.
CHORE_SECONDS = 1


class Scheduler:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._snapshots = SnapshotReader(context)
        self._explainer = Explainer(context, self._snapshots)
        self._relocator = Relocator(context)
        self._reader = LaneReader(context)
        self._pools = PoolManager(context, self._snapshots)
        self._preemptor = FleetPreemptor(context)
        self._deficits = Deficits()
        self._chores_due_at = -math.inf
        self._has_more_overdue = False

    def step(self) -> Pause:
        context = self._context
        until_chores = self._chores_due_at - context.database.clock()
        if until_chores <= 0 or self._has_more_overdue:
            self._has_more_overdue = end_overdue(context, self._explainer)
        if until_chores <= 0:
            self._relocator.look()
            self._chores_due_at = context.database.clock() + CHORE_SECONDS
        all_lanes = context.database.read(waiting.lanes)
        lanes = [lane for lane in all_lanes if not lane.pool]
        self._reader.forget_all_but(lanes)
        has_round = bool(lanes or self._relocator.lanes)
        nominations = self._preemptor.read_nominations() if has_round else []
        snapshot = self._snapshots.snapshot({*lanes, *self._relocator.lanes}) if has_round else None
        has_more = snapshot is not None and self._decide(lanes, nominations, snapshot)
        # The pools come second, so that the room which a runner has given up goes to the run that it was for.
        for_pools = self._pools.step(all_lanes, snapshot, self._preemptor.nominees if has_round else ())
        if has_more or self._has_more_overdue:
            return AT_ONCE
        # The notification that caused this step may concern a chore that was not yet due, or capacity that
        # a reused snapshot does not show as free. No second notification will come for either.
        pauses = [min(until_chores, CHORE_SECONDS)] if until_chores > 0 else []
        pauses += [] if for_pools is None else [for_pools]
        if has_round and (expires_at := self._snapshots.reused_until):
            pauses.append(max(AT_ONCE, expires_at - context.database.clock()))
        return min(pauses, default=None)

    def _decide(
        self, lanes: Sequence[Lane], nominations: Sequence[Nomination], snapshot: FleetSnapshot
    ) -> bool:
        """Run one round. Return True if there is more to do at once."""
        context = self._context
        # A lane's needs are unknown if it was empty a moment ago. A run that entered since has notified us.
        lanes = [lane for lane in lanes if not lane.needs or lane.needs in context.known_needs]
        self._preemptor.begin_round(snapshot)
        this_round = Round(
            snapshot,
            self._deficits,
            context.periods.reserve_after,
            self._reader.look_further,
            preemptor=self._preemptor,
        )
        try:
            first = list(this_round.admit_nominees(nominations))
            moves, _ = _a_rounds_worth(self._relocator.moves(snapshot, this_round.assigner))
            in_order = self._reader.open([lane for lane in lanes if this_round.is_open_to(lane)])
            assignments, has_more = _a_rounds_worth(this_round.admit(in_order))
        finally:
            reservations = this_round.close()
        is_reserving_anew = reservations != snapshot.reservations
        decisions: list[_Decision] = [*moves, *((None, each) for each in (*first, *assignments))]
        recorded = context.quarantine.handle(
            "schedule", decisions, _key_of, lambda some: context.write(_record, some)
        )
        is_outdated = self._preemptor.store(this_round.preemptions)
        if is_reserving_anew:
            context.write(queues.set_reserved, reservations)
        unfinished = [
            end_missing_dependencies(context, lane, snapshot.shards) for lane in lanes if lane.needs
        ]
        has_moved = any(withdrawal for withdrawal, _ in recorded)
        return (has_more and bool(recorded)) or has_moved or is_outdated or any(unfinished)


def _a_rounds_worth(decisions: Iterator[T]) -> tuple[list[T], bool]:
    """Take as many decisions as one round may make, and say whether there may be more."""
    taken, deadline = [], math.inf
    for decision in decisions:
        # The time runs from the first decision, or a slow start would limit every round to that one.
        deadline = min(deadline, time.monotonic() + MAX_ROUND_SECONDS)
        taken.append(decision)
        if len(taken) == MAX_PER_ROUND or time.monotonic() > deadline:
            return taken, True
    return taken, False


def _key_of(decision: _Decision) -> str:
    withdrawal, assignment = decision
    return str(withdrawal.attempt.run_seq if withdrawal else assignment and assignment.run_seq)


def _record(tx: Transaction, decisions: Sequence[_Decision]) -> None:
    withdrawals = [withdrawal for withdrawal, _ in decisions if withdrawal]
    done = {None, *(withdraw(tx, withdrawals) if withdrawals else ())}
    if assignments := [onward for withdrawal, onward in decisions if onward and withdrawal in done]:
        assign(tx, assignments)
