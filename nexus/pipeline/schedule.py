"""Schedule: snapshot, decide, and store an attempt for each run that may start.

Limits need one view, so only the holder of the dispatcher's lease decides.
It calls no shard, and therefore no shard can hold it up.
"""

from nexus.admission.capacity import ShardLoad, open_to
from nexus.admission.decide import decide
from nexus.admission.lanes import Lane, Waiting
from nexus.pipeline.context import AT_ONCE, Context, Duty, Pause
from nexus.store import fleet, waiting
from nexus.store.database import Transaction

MAX_PER_ROUND = 500


def schedule(context: Context) -> Pause:
    heads, loads = context.database.read(_snapshot)
    assignments = decide(heads, loads)[:MAX_PER_ROUND]
    if assignments:
        context.write(waiting.open_attempts, assignments)
    for shard in {assignment.shard for assignment in assignments}:
        context.signals.nudge(Duty.LAUNCH, shard)
    return AT_ONCE if len(assignments) == MAX_PER_ROUND else None


def _snapshot(tx: Transaction) -> tuple[dict[Lane, list[Waiting]], list[ShardLoad]]:
    """Of each lane, only as many runs as its shards have room for."""
    lanes = waiting.lanes(tx)
    loads = fleet.loads(tx) if lanes else []
    room = {
        lane: min(MAX_PER_ROUND, sum(load.room_for(lane) for load in open_to(lane, loads))) for lane in lanes
    }
    return {lane: waiting.head(tx, lane, count) for lane, count in room.items() if count}, loads
