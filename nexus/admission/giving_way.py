"""Which runners should exit, between two runs, so that a waiting run gets their room.

Giving way loses no work, but costs a new runner's start. So an idle runner always gives way, and a busy one
only to a run that would have come before its pool's next run had each been a Job.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from nexus.admission.capacity import ShardLoad
from nexus.admission.lanes import Lane
from nexus.admission.pools import Backlog, Runner
from nexus.admission.queues import QueueLoad, beyond_quota
from nexus.admission.shares import dominant_share
from nexus.admission.snapshot import FleetSnapshot
from nexus.placement import Demand, Node
from nexus.placement.amounts import Amounts

# A busy runner first works for this long, and for this many times as long as it took to start.
MIN_WORK_SECONDS, MIN_WORK_IN_STARTS = 2, 5
# Where fair share cannot divide the room, as with one slot, queues take turns of this length.
TURN_SECONDS = 30
# A runner that is still not out this long after it was told to give way is in a long run. Another is asked.
PATIENCE_SECONDS = 5


class Claim(Struct, frozen=True):
    """A run that waits for room. For a runner, the priority and `seq` are those of its pool's next run."""

    lane: Lane
    demand: Demand
    priority: int
    seq: int
    pool_id: str | None = None
    pending_on: str | None = None  # Set if it has a Job, whose pod has no room on this shard.


class Holder(Struct, frozen=True):
    """A runner that holds capacity."""

    runner: Runner
    requests: Amounts
    backlog: Backlog  # That of its pool.

    @property
    def is_idle(self) -> bool:
        return not (self.runner.holding or self.backlog.count)


def in_the_way(claim: Claim, holders: Sequence[Holder], snapshot: FleetSnapshot) -> list[Holder]:
    """Return the fewest runners whose exit lets the run start, or none if their exit would not be enough."""
    queue = snapshot.queues.get(claim.lane.queue)
    if queue is None or queue.is_paused:
        return []
    weaker = sorted(
        (each for each in holders if each.runner.pool_id != claim.pool_id and _yields(each, claim, snapshot)),
        key=lambda each: (not each.is_idle, not each.runner.dismissal, -each.runner.run.seq),
    )
    if claim.pending_on:  # Only the cluster knows what the pod lacks, so one runner at a time makes room.
        return [each for each in weaker if each.runner.shard == claim.pending_on][:1]
    options = [
        each for demand in claim.demand.forms for each in _options(claim, demand, queue, weaker, snapshot)
    ]
    return min(options, key=lambda some: (sum(not each.is_idle for each in some), len(some)), default=[])


def _yields(holder: Holder, claim: Claim, snapshot: FleetSnapshot) -> bool:
    runner, run = holder.runner, holder.runner.run
    if holder.is_idle or run.stage.is_final:
        return True
    if runner.dismissed_at:
        return snapshot.now < runner.dismissed_at + PATIENCE_SECONDS
    if not (runner.first_run_at and run.attempt and run.attempt.launched_at):
        return False
    worked = snapshot.now - runner.first_run_at
    least = max(MIN_WORK_SECONDS, MIN_WORK_IN_STARTS * (runner.first_run_at - run.attempt.launched_at))
    if worked < max(least, TURN_SECONDS if claim.pending_on else 0):
        return False
    if run.queue == claim.lane.queue:
        backlog = holder.backlog
        return bool(backlog.count) and (-claim.priority, claim.seq) < (-backlog.priority, backlog.seq)
    owed, holding = snapshot.queues[claim.lane.queue], snapshot.queues.get(run.queue)
    if holding is None or (worked >= TURN_SECONDS and not +owed.used):
        return True
    # The comparison is with the share that the run's queue would then have, so the room is not taken back.
    then = owed.used + Counter({} if claim.pending_on else claim.demand.requests)
    shares = (dominant_share(used, snapshot.capacity) for used in (then, holding.used))
    return next(shares) / owed.weight < next(shares) / holding.weight


def _options(
    claim: Claim, demand: Demand, queue: QueueLoad, weaker: Sequence[Holder], snapshot: FleetSnapshot
) -> Iterator[list[Holder]]:
    """Yield, for each node that could take the run, the runners that would have to go."""
    if beyond_quota(queue.name, queue.limits, demand.requests):
        return
    for_quota, left = [], structs.replace(queue, used=queue.used.copy())
    for holder in (each for each in weaker if each.runner.run.queue == queue.name):
        if any(holder.requests.get(name) for name in left.short_of(demand.requests, claim.lane.depth)):
            for_quota.append(holder)
            left.used.subtract(holder.requests)
    if left.short_of(demand.requests, claim.lane.depth):
        return
    for load in (each for each in snapshot.shards if each.is_usable_by(claim.lane)):
        there = [each for each in (*for_quota, *weaker) if each.runner.shard == load.terms.name]
        for node in snapshot.engine.fits_once_vacated(demand, load.terms.name):
            if (for_room := _to_make_room(claim.lane, demand, load, node, there)) is not None:
                yield list({each.runner.id: each for each in (*for_quota, *for_room)}.values())


def _to_make_room(
    lane: Lane, demand: Demand, load: ShardLoad, node: Node, on_shard: Sequence[Holder]
) -> list[Holder] | None:
    if not load.room_for(lane):  # A cluster's limit is on Jobs that have not started, and so not on runners.
        return list(on_shard[:1]) if load.terms.is_local and on_shard else None
    lacking = +Counter({name: asked - node.free(name) for name, asked in demand.requests.items()})
    going: dict[str, Holder] = {}
    for holder in on_shard if node.is_real else ():
        attempt = holder.runner.run.attempt
        is_here = attempt and attempt.id.job_name in node.jobs and holder.runner.id not in going
        if is_here and any(holder.requests.get(name) for name in lacking):
            going[holder.runner.id] = holder
            lacking -= Counter(holder.requests)
    return None if lacking and node.is_real else list(going.values())
