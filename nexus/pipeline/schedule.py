"""Schedule: snapshot, decide, and store an attempt for each run that may start.

Limits need one view, so only the holder of a lease decides. It calls no shard, and therefore no
shard can hold it up.
"""

from nexus.admission.capacity import ShardLoad, open_to
from nexus.admission.decide import decide
from nexus.admission.lanes import Lane, Waiting
from nexus.pipeline.context import Context, Duty
from nexus.store import fleet, leases, waiting
from nexus.store.database import Transaction

LEASE_NAME = "dispatcher"
LEASE_SECONDS = 15
MAX_PER_ROUND = 500


class Dispatcher:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lease: leases.Lease | None = None

    def run_round(self) -> bool:
        """Return True if another round is due at once."""
        database = self._context.database
        heads, loads = database.read(_snapshot)
        if not heads:
            return False
        if self._lease is None or self._lease.expires_at - database.clock() < LEASE_SECONDS / 2:
            self._lease = database.write(leases.acquire, LEASE_NAME, self._context.holder, LEASE_SECONDS)
            return self._lease is not None  # The snapshot is from before the lease, so take another.
        assignments = decide(heads, loads)[:MAX_PER_ROUND]
        if not database.write(waiting.open_attempts, self._lease, assignments):
            self._lease = None
            return False
        for shard in {assignment.shard for assignment in assignments}:
            self._context.signals.nudge(Duty.LAUNCH, shard)
        return len(assignments) == MAX_PER_ROUND


def _snapshot(tx: Transaction) -> tuple[dict[Lane, list[Waiting]], list[ShardLoad]]:
    """Of each lane, only as many runs as its shards have room for."""
    lanes = waiting.lanes(tx)
    loads = fleet.loads(tx) if lanes else []
    room = {
        lane: min(MAX_PER_ROUND, sum(load.room_for(lane) for load in open_to(lane, loads))) for lane in lanes
    }
    return {lane: waiting.head(tx, lane, count) for lane, count in room.items() if count}, loads
