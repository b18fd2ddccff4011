"""Schedule: snapshot, decide, and store an attempt for each run that may start.

Limits need one view, so only the holder of the dispatcher's lease decides.
It calls no shard, and therefore no shard can hold it up.
"""

from collections.abc import Sequence

from nexus.admission.capacity import ShardLoad, missing_everywhere, open_to
from nexus.admission.decide import decide
from nexus.admission.lanes import Lane, Waiting
from nexus.pipeline.context import AT_ONCE, Context, Duty, Pause
from nexus.pipeline.readiness import needs_of_lanes, note_lacks
from nexus.runs import verdicts
from nexus.runs.jobs import Trouble
from nexus.store import endings, fleet, waiting
from nexus.store.database import Transaction
from nexus.templates.needs import SECRET, kind_and_name

MAX_PER_ROUND = 500


def schedule(context: Context) -> Pause:
    lanes, loads = context.database.read(_lanes_and_loads)
    if not lanes:
        return None
    needs = needs_of_lanes(context, lanes)
    note_lacks(context, loads, needs)
    lanes = [lane for lane in lanes if not lane.needs or lane.needs in needs]
    assignments = decide(context.database.read(_heads, lanes, loads), loads)[:MAX_PER_ROUND]
    if assignments:
        context.write(waiting.open_attempts, assignments)
    for shard in {assignment.shard for assignment in assignments}:
        context.signals.nudge(Duty.LAUNCH, shard)
    given_up = [_give_up(context, lane, loads) for lane in lanes if lane.needs]
    return AT_ONCE if MAX_PER_ROUND in (len(assignments), *given_up) else None


def _lanes_and_loads(tx: Transaction) -> tuple[list[Lane], list[ShardLoad]]:
    lanes = waiting.lanes(tx)
    return lanes, fleet.loads(tx) if lanes else []


def _heads(tx: Transaction, lanes: Sequence[Lane], loads: Sequence[ShardLoad]) -> dict[Lane, list[Waiting]]:
    """Of each lane, only as many runs as its shards have room for."""
    room = {
        lane: min(MAX_PER_ROUND, sum(load.room_for(lane) for load in open_to(lane, loads))) for lane in lanes
    }
    return {lane: waiting.head(tx, lane, count) for lane, count in room.items() if count}


def _give_up(context: Context, lane: Lane, loads: Sequence[ShardLoad]) -> int:
    """End the runs that have waited out their grace for something that exists nowhere. Return how many."""
    cutoff = context.database.clock() - context.periods.start_grace
    lacks = missing_everywhere(lane, loads)
    if not lacks or any(lack.supply.since > cutoff for lack in lacks.values()):
        return 0
    kind, _ = kind_and_name(next(iter(lacks.values())).item)
    outcome = verdicts.never_supplied(
        Trouble.MISSING_SECRET if kind == SECRET else Trouble.MISSING_CONFIG_MAP,
        "\n".join(f"Shard {shard} lacks {lack}." for shard, lack in lacks.items()),
    )
    run_ids = context.database.read(waiting.arrived_before, lane, cutoff, MAX_PER_ROUND)
    if run_ids:
        context.announce(context.write(endings.finish, dict.fromkeys(run_ids, outcome)))
    return len(run_ids)
