"""Which runners should exit, between two runs, so that a waiting run gets their room.

Giving way loses no work, but costs a new runner's start. So an idle runner always gives way, and a busy one
only to a run that would have come before its pool's next run had each been a Job.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from nexus.admission.lanes import Lane
from nexus.admission.pools import Backlog, Runner
from nexus.admission.room import Locator, Occupant, Occupants, cost_of, make_room
from nexus.admission.shares import weighted_share
from nexus.admission.snapshot import FleetSnapshot
from nexus.placement import Demand

# A busy runner first works for this long, and for this many times as long as it took to start.
MIN_WORK_SECONDS, MIN_WORK_IN_STARTS = 2, 5
# Where fair share cannot divide the room, as with one slot, queues take turns of this length.
TURN_SECONDS = 30
# A runner that is still not out this long after it was told to give way is in a long run. Another is asked.
PATIENCE_SECONDS = 5


class Contender(Struct, frozen=True):
    """A run that waits for room. For a runner, the priority and `seq` are those of its pool's next run."""

    lane: Lane
    demand: Demand
    priority: int
    seq: int
    pool_id: str | None = None
    pending_on: str | None = None  # Set if it has a Job, whose pod has no room on this shard.


class PlacedRunner(Struct, frozen=True):
    """A runner that holds capacity."""

    runner: Runner
    demand: Demand
    backlog: Backlog  # That of its pool.

    @property
    def is_idle(self) -> bool:
        return not (self.runner.holding or self.backlog.count)


def in_the_way(
    contender: Contender, placed_runners: Sequence[PlacedRunner], snapshot: FleetSnapshot
) -> list[PlacedRunner]:
    """Return the fewest runners whose exit lets the run start, or none if their exit would not be enough."""
    queue = snapshot.queues.get(contender.lane.queue)
    if queue is None or queue.is_paused:
        return []
    weaker = {
        each.runner.run.seq: each
        for each in sorted(
            placed_runners,
            key=lambda each: (not each.is_idle, not each.runner.dismissal, -each.runner.run.seq),
        )
        if each.runner.pool_id != contender.pool_id and _yields(each, contender, snapshot)
    }
    if contender.pending_on:  # Only the cluster knows what the pod lacks, so one runner at a time makes room.
        return [each for each in weaker.values() if each.runner.shard == contender.pending_on][:1]
    shards = {each.runner.shard for each in weaker.values()}
    loads = [load for load in snapshot.shards if load.is_usable_by(contender.lane)]
    locate = Locator(snapshot, [load for load in snapshot.shards if load.terms.name in shards])
    occupants = Occupants(
        Occupant(
            seq,
            attempt.shard,
            locate(attempt.shard, attempt.id.job_name, 1),
            each.demand,
            # No work is lost. This only makes the search prefer a runner that has been dismissed already.
            since=snapshot.now - (not each.runner.dismissal),
            is_free=each.is_idle,
        )
        for seq, each in weaker.items()
        if (attempt := each.runner.run.attempt)
    )
    rooms = (
        make_room(contender.lane, form, loads, occupants, snapshot, lambda _: True)
        for form in contender.demand.forms
    )
    best = min(filter(None, rooms), key=lambda room: cost_of(room.victims, snapshot.now), default=None)
    return [weaker[each.seq] for each in best.victims] if best else []


def _yields(placed: PlacedRunner, contender: Contender, snapshot: FleetSnapshot) -> bool:
    runner, run = placed.runner, placed.runner.run
    # A pool does not grow while one of its runners gives way. If a stuck runner counted, any waiting Job
    # that lacks quota would keep the pool without runners, however young that Job is.
    if runner.is_stuck(snapshot.now):
        return False
    if placed.is_idle or run.stage.is_final:
        return True
    if runner.dismissed_at:
        return snapshot.now < runner.dismissed_at + PATIENCE_SECONDS
    if not (runner.first_run_at and run.attempt and run.attempt.launched_at):
        return False
    worked = snapshot.now - runner.first_run_at
    least = max(MIN_WORK_SECONDS, MIN_WORK_IN_STARTS * (runner.first_run_at - run.attempt.launched_at))
    if worked < max(least, TURN_SECONDS if contender.pending_on else 0):
        return False
    if run.queue == contender.lane.queue:
        backlog = placed.backlog
        return bool(backlog.count) and (-contender.priority, contender.seq) < (-backlog.priority, backlog.seq)
    owed, holding = snapshot.queues[contender.lane.queue], snapshot.queues.get(run.queue)
    if holding and max(holding.above_guarantee(holding.used, placed.demand.total), default=1) <= 0:
        return False
    if (
        holding is None
        or owed.is_guaranteed(contender.demand.total)
        or (worked >= TURN_SECONDS and not +owed.used)
    ):
        return True
    # The comparison is with the share that the run's queue would then have, so the room is not taken back.
    then = owed.used + Counter({} if contender.pending_on else contender.demand.total)
    capacity = snapshot.capacity
    return weighted_share(owed, then, capacity) < weighted_share(holding, holding.used, capacity)
