"""Why an unfinished run is where it is, in plain words."""

from collections.abc import Sequence

from nexus.admission.capacity import ShardLoad, open_to
from nexus.admission.lanes import Lane, parse_lane
from nexus.runs.records import Attempt, Run
from nexus.runs.stages import AttemptState


def reason_for(run: Run, loads: Sequence[ShardLoad]) -> str | None:
    if run.lane:
        return _while_waiting(parse_lane(run.lane), loads)
    if run.attempt and not run.stage.is_final:
        return _on_shard(run.attempt, {load.terms.name: load for load in loads}.get(run.attempt.shard))
    return None


def _while_waiting(lane: Lane, loads: Sequence[ShardLoad]) -> str:
    serving = [load for load in loads if load.serves(lane)]
    if open_to(lane, loads):
        return "Waiting for the next scheduling round: a shard has room."
    if serving:
        return f"Waiting: {'; '.join(_obstacle(load, lane.needs) for load in serving)}."
    if loads:
        configured = ", ".join(load.terms.name for load in loads)
        return (
            f"Waiting: its workgroup needs shard {' or '.join(lane.shards)}, but there is only {configured}."
        )
    return (
        "Waiting: there are no shards. The server, or with --redis-url a running `nexus worker`, "
        "needs *.kubeconfig files in --shards, or --standalone or --local-shard."
    )


def _obstacle(load: ShardLoad, needs: str = "") -> str:
    name, limit = load.terms.name, load.terms.limit
    if load.problem:
        return f"shard {name} is unreachable ({load.problem})"
    if needs in load.lacks:
        return f"shard {name} lacks {load.lacks[needs]}"
    if load.create_error:
        return f"shard {name} is failing to create Jobs ({load.create_error})"
    if load.terms.is_local:
        lingering = "".join(
            f"; {run_id} has finished, but its process lives on" for run_id in load.lingering[:3]
        )
        return f"shard {name} has no free slot (--local-slots is {limit}{lingering})"
    return f"shard {name} is full of Jobs that have yet to start (--max-pending is {limit})"


def _on_shard(attempt: Attempt, load: ShardLoad | None) -> str:
    if attempt.verdict_due_at is not None:
        return (
            f"Its Job is over on shard {attempt.shard}. The algorithm has a moment left in which to report."
        )
    if load is None:
        return f"It was given to shard {attempt.shard}, which no running worker has."
    if load.problem:
        return f"Waiting for news: {_obstacle(load)}."
    activity = {
        AttemptState.ASSIGNED: "Its Job is being created",
        AttemptState.PENDING: "Its Job is waiting to start",
    }.get(attempt.state, "Running")
    return f"{activity} on shard {attempt.shard}" + (f": {attempt.note}" if attempt.note else ".")
