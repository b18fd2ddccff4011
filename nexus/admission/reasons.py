"""Why an unfinished run is where it is, in plain words."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from nexus.admission.assigner import Assigner
from nexus.admission.capacity import ShardLoad
from nexus.admission.lanes import Lane
from nexus.admission.pools import Runner, RunnerState
from nexus.admission.queues import QueueLoad, beyond_quota
from nexus.admission.snapshot import FleetSnapshot
from nexus.placement import Demand
from nexus.placement.amounts import PODS, in_words
from nexus.placement.filters import INSUFFICIENT, TOO_MANY_PODS
from nexus.placement.score_cache import ShardScore
from nexus.runs.jobs import LACK_OF_ROOM, Reason
from nexus.runs.records import Attempt
from nexus.runs.stages import AttemptState
from nexus.templates.configuration import Configuration

MAX_REASONS_PER_SHARD = 3
MAX_NAMED_RUNS = 20

_NO_SHARDS = (
    "there are no shards. The server, or with --redis-url a running `nexus worker`, "
    "needs *.kubeconfig files in --shards, or --standalone or --local-shard"
)


class Wait(Struct, frozen=True):
    """What stands between a run in its queue and a start."""

    queue: str | None  # The queue's obstacle, as the words that follow "queue NAME" or "which".
    shards: Mapping[str, str | None]  # The obstacle on each shard that it may use, or None for room.
    otherwise: str | None  # An obstacle that belongs to no single queue or shard.
    will_pass: bool  # Whether the end of other runs is all that it waits for.

    @property
    def is_over(self) -> bool:
        return not self.queue and None in self.shards.values()

    def clauses(self) -> list[str]:
        obstacles = list(self.shards.values())
        if None in obstacles:
            return [] if self.queue else ["a shard has room, so it waits only for its turn"]
        return [each for each in (*obstacles, self.otherwise) if each]

    def reason(self, queue_name: str) -> str:
        of_queue = [f"queue {queue_name} {self.queue}"] if self.queue else []
        return f"Waiting: {'; '.join([*of_queue, *self.clauses()])}."


def runs_in_words(run_ids: Sequence[str]) -> str:
    rest = f" and {more:,} more" if (more := len(run_ids) - MAX_NAMED_RUNS) > 0 else ""
    return f"run{'s' * (len(run_ids) > 1)} {', '.join(run_ids[:MAX_NAMED_RUNS])}{rest}"


def wait_of(
    run_seq: int, lane: Lane, demand: Demand, snapshot: FleetSnapshot, *, tells_counts: bool = True
) -> Wait:
    """What a run in its queue waits for.

    Without `tells_counts`, the answer does not reveal other runs' ids, their number or how much they use.
    """
    in_tier, *others = (_wait_as(run_seq, lane, each, snapshot, tells_counts) for each in demand.forms)
    if not others or in_tier.is_over:
        return in_tier
    (ordinary,) = others
    if ordinary.is_over:
        return ordinary
    return Wait(
        _both(in_tier.queue, ordinary.queue, ""),
        {name: _both(each, ordinary.shards[name], f"shard {name}") for name, each in in_tier.shards.items()},
        in_tier.otherwise and ordinary.otherwise,
        in_tier.will_pass or ordinary.will_pass,
    )


def _both(in_tier: str | None, ordinary: str | None, subject: str) -> str | None:
    if not (in_tier and ordinary) or in_tier == ordinary:
        return in_tier or ordinary
    return f"{in_tier}, and for a fallback {ordinary.removeprefix(subject).lstrip(': ')}"


def _wait_as(run_seq: int, lane: Lane, demand: Demand, snapshot: FleetSnapshot, tells_counts: bool) -> Wait:
    assigner = Assigner(snapshot.shards, snapshot.engine)
    serving = [load for load in snapshot.shards if load.serves(lane)]
    candidates = {load.terms.name for load in assigner.candidates(lane, demand)}
    shard_scores = {each.shard: each for each in snapshot.engine.score_shards(demand, sorted(candidates))}
    obstacles = {
        load.terms.name: _lack_of_room(
            run_seq, lane, demand, load, shard_scores[load.terms.name], snapshot, tells_counts
        )
        if load.terms.name in candidates
        else f"shard {load.terms.name} {load.why_closed(lane.needs)}"
        for load in serving
    }
    of_queue, queue_will_pass = _queue_obstacle(run_seq, lane, demand, snapshot, tells_counts)
    homes = [
        load
        for load in serving
        if load.terms.name in candidates
        and assigner.could_hold(load.terms.name, structs.replace(demand, fallback={}))
    ]
    is_deadlock = bool(homes and lane.depth) and all(
        load.has_only_lenders and not shard_scores[load.terms.name].best for load in homes
    )
    if not snapshot.shards:
        otherwise: str | None = _NO_SHARDS
    elif not serving:
        configured = ", ".join(load.terms.name for load in snapshot.shards)
        otherwise = f"its workgroup needs shard {' or '.join(lane.shards)}, but there is only {configured}"
    elif lane.depth and not candidates and any(load.cordon and load.lenders for load in serving):
        otherwise = "a parent that waits for it there cannot end, so uncordon the shard or cancel the parent"
    elif candidates and not homes:
        what = (
            f"its {demand.pods} members would not fit there"
            if demand.pods > 1
            else "no node there would fit it"
        )
        otherwise = f"{what} even if all other runs ended"
    else:
        otherwise = _deadlock(homes, tells_counts) if is_deadlock else None
    return Wait(of_queue, obstacles, otherwise, queue_will_pass and bool(homes) and not is_deadlock)


def wait_in_pool(
    runners: Sequence[Runner], limit: int, queue: QueueLoad | None, of_next: str | None, failure: str | None
) -> Wait:
    """What a pool's run waits for. `of_next` is the reason of the runner that is nearest to starting."""
    if queue and queue.is_paused:
        return Wait("is paused", {}, None, False)
    at_work = sum(runner.state in (RunnerState.BUSY, RunnerState.IDLE) for runner in runners)
    clauses = [f"its pool has {at_work:,} runner{'s' * (at_work > 1)} at work"] if at_work else []
    if at_work >= limit:
        clauses[0] += ", which is its max"
    elif of_next:
        which = "another" if at_work else "its pool's first runner"
        clauses.append(f"{which} is on its way ({of_next.removeprefix('Waiting: ').rstrip('.')})")
    elif not at_work:
        clauses.append("its pool is about to start a runner")
    if failure:
        clauses.append(f"the last runner ended before it took a run ({failure.rstrip('.')})")
    return Wait(None, {}, "; ".join(clauses), bool(at_work))


def reason_on_shard(
    attempt: Attempt,
    depth: int,
    configuration: Configuration,
    load: ShardLoad | None,
    *,
    tells_counts: bool = True,
) -> str:
    dispatch = configuration.spec.dispatch
    if attempt.result_due_at is not None:
        return (
            f"Its Job is over on shard {attempt.shard}. The algorithm has a moment left in which to report."
        )
    if load is None:
        return f"It was given to shard {attempt.shard}, which no running worker has."
    if load.problem:
        grace = f" It is relaunched on a shard with room after {dispatch.lost_shard_grace_seconds} s of that."
        return f"Waiting for news: shard {attempt.shard} {load.why_closed()}." + grace * (
            dispatch.on_lost_shard == "relaunch"
        )
    if attempt.interruption:
        grace = f"It has up to {configuration.grace_seconds:,} s to exit, and then returns to its queue."
        return f"Stopping on shard {attempt.shard}: {attempt.interruption}. {attempt.note or grace}"
    if attempt.runner_id:
        activity = "Running on" if attempt.started_at else "It is next in line on"
        return f"{activity} runner {attempt.runner_id}, on shard {attempt.shard}."
    if attempt.reason_code == Reason.NODE_LOST:
        relaunch = f"It returns to its queue after {dispatch.lost_shard_grace_seconds} s of that."
        wait = "It runs again if that Node is deleted, and ends if it is cancelled."
        plan = relaunch if dispatch.on_lost_shard == "relaunch" else wait
        return f"Waiting for news from shard {attempt.shard}. {attempt.note} {plan}"
    activity = {
        AttemptState.ASSIGNED: "Its Job is being created",
        AttemptState.PENDING: "Its Job is waiting to start",
    }.get(AttemptState.STARTED if attempt.started_at else attempt.state, "Running")
    if attempt.replicas and attempt.state is AttemptState.PENDING:
        activity = f"Its {attempt.replicas} members are not all running yet"
    elif attempt.started_at and attempt.reason_code in LACK_OF_ROOM:
        claims = configuration.volume_claims
        tie = f", and its claim {claims[0]} keeps it from moving" if claims else ""
        activity = f"Its pod has ended{tie}. The next is waiting for room"
    reason = f"{activity} on shard {attempt.shard}" + (f": {attempt.note}" if attempt.note else ".")
    if depth and attempt.reason_code in LACK_OF_ROOM and load.has_only_lenders:
        return f"{reason.rstrip('. ')}; {_deadlock([load], tells_counts)}."
    return reason


def _queue_obstacle(
    run_seq: int, lane: Lane, demand: Demand, snapshot: FleetSnapshot, tells_counts: bool
) -> tuple[str | None, bool]:
    """What in its queue holds the run back, if anything, and whether that ends as other runs end."""
    queue = snapshot.queues.get(lane.queue)
    if queue is None:
        return "is not defined", False
    if queue.is_paused:
        return "is paused", False
    if never := beyond_quota(queue.name, queue.limits, demand.total):
        return f"has become too small for it: {never}", False
    if shortages := queue.short_of(demand.total, lane.depth):
        name = next(iter(shortages))
        limit, used = queue.limits[name], queue.used[name]
        if name == PODS:
            return f"is at its maxRunning of {limit:,}", True
        if not tells_counts:
            return f"has too little left of its quota of {in_words(name, limit)}", True
        if used >= limit:
            return f"is at its quota of {in_words(name, limit)}", True
        left, asked = in_words(name, limit - used), in_words(name, demand.total[name])
        return f"has {left} left of its quota of {in_words(name, limit)}, and the run asks for {asked}", True
    if kept := snapshot.reservations.withheld_from(queue, demand.total, lane.depth, run_seq):
        what = "next place" if kept == PODS else f"quota of {kept}"
        return f"is saving its {what} for a run that has waited long", True
    return None, True


def _lack_of_room(
    run_seq: int,
    lane: Lane,
    demand: Demand,
    load: ShardLoad,
    shard_score: ShardScore,
    snapshot: FleetSnapshot,
    tells_counts: bool,
) -> str | None:
    name, limit = load.terms.name, load.terms.limit
    reserved_for = snapshot.reservations.shards.get(name)
    remark = " (reserved for this run)" * (reserved_for == run_seq)
    if not shard_score.best:
        return f"shard {name}{remark}: {_misfit(demand, shard_score)}"
    if demand.replicas:
        fitting = len(Assigner([load], snapshot.engine).nodes_for(demand, shard_score))
        if (fitting := min(fitting, load.room_for(lane)) if load.terms.is_local else fitting) < demand.pods:
            slots = f" (--local-slots is {limit})" * load.terms.is_local
            return f"shard {name}{remark} has room for {fitting} of its {demand.pods} members{slots}"
        if load.starting_gangs:
            return f"shard {name} is starting another gang, and starts one at a time"
    if not load.room_for(lane) and load.terms.is_local:
        # Callers share a snapshot, and one with limited rights must not learn the ids of others' runs.
        named = load.lingering[:3] if tells_counts else []
        lingering = "".join(f"; {each} has finished, but its process lives on" for each in named)
        return f"shard {name} has no free slot (--local-slots is {limit}{lingering})"
    if not load.room_for(lane):
        return f"shard {name} is full of Jobs that have yet to start (--max-pending is {limit})"
    if reserved_for not in (None, run_seq):
        return f"shard {name} is reserved for a run that has waited long"
    return None


def _misfit(demand: Demand, shard_score: ShardScore) -> str:
    counts: Counter[str] = Counter()
    for _, reason, nodes in shard_score.rejections:
        counts[reason] += nodes
    total = f"0 of {shard_score.nodes:,} nodes"
    wants = {INSUFFICIENT + name: in_words(name, asked, "free") for name, asked in demand.requests.items()}
    wants[TOO_MANY_PODS] = "room for another pod"
    if not shard_score.nodes:
        return ", ".join(
            f"no node is seen to have {wants[each]}" if each in wants else each for each in counts
        )
    if len(counts) == 1 and (want := wants.get(next(iter(counts)))):
        return f"{total} have {want}"
    parts = (
        f"{nodes:,} without {wants[reason]}" if reason in wants else f"{nodes:,}: {reason}"
        for reason, nodes in counts.most_common(MAX_REASONS_PER_SHARD)
    )
    return f"{total} fit ({', '.join(parts)}{', and others' * (len(counts) > MAX_REASONS_PER_SHARD)})"


def _deadlock(shards: list[ShardLoad], tells_counts: bool) -> str:
    names = " and ".join(load.terms.name for load in shards)
    count = f" ({sum(len(load.lenders) for load in shards)})" if tells_counts else ""
    return (
        f"deadlock: all runs on shard {names}{count} are parents with unfinished children, and hold the "
        "room that this child needs. Cancel a parent or add nodes, and give parents a queue with a maxRunning"
    )
