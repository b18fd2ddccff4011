"""Clean up: store a Job's last log lines, then delete it: at once if it is to stop, or else when due."""

from concurrent.futures import Executor
from functools import partial

import structlog

from nexus.pipeline.context import AT_ONCE, Context, Duty, Pause
from nexus.pipeline.marking import mark_finished_jobs
from nexus.runs.stages import Propagation
from nexus.shards.protocol import Shard, ShardUnavailable
from nexus.store import removals
from nexus.store.removals import Removal

log = structlog.get_logger()

BATCH = 64
RECHECK_SECONDS = 0.5
OUTAGE_SECONDS = 10


def clean_up(context: Context, shard: Shard, calls: Executor) -> Pause:
    mark_finished_jobs(context, shard, calls)
    batch = int(min(BATCH, shard.calls_per_second))
    due = context.database.read(removals.due, shard.terms.name, batch)
    if not due:
        return None
    attempts = [removal.attempt for removal in due]
    logs = zip(attempts, calls.map(partial(_read_log, shard), due), strict=True)
    if tails := {attempt: tail for attempt, tail in logs if tail is not None}:
        context.write(removals.keep_logs, tails, are_final=True)
    waits = dict(zip(attempts, calls.map(partial(_remove, shard), due), strict=True))
    removed = [attempt for attempt, wait in waits.items() if wait is None]
    context.write(removals.settle, removed, {attempt: wait for attempt, wait in waits.items() if wait})
    if removed:
        context.signals.nudge(Duty.SCHEDULE)
    return AT_ONCE if len(due) == batch else RECHECK_SECONDS


def _read_log(shard: Shard, removal: Removal) -> str | None:
    return shard.read_log(removal.attempt, removal.job_uid) if removal.needs_log and removal.job_uid else None


def _remove(shard: Shard, removal: Removal) -> float | None:
    """None once the Job is gone; until then, the seconds to wait before trying again."""
    if removal.stays_for is not None:
        return max(removal.stays_for, RECHECK_SECONDS)
    name = removal.attempt.job_name
    try:
        if removal.job_uid:
            is_gone = shard.remove(name, removal.job_uid, removal.propagation)
        else:  # A create may have got through unrecorded.
            found = shard.find(removal.attempt)
            is_gone = found is None or shard.remove(name, found.uid, Propagation.BACKGROUND)
    except ShardUnavailable as error:
        log.warning("job_not_removed", shard=shard.terms.name, job=name, reason=str(error))
        return OUTAGE_SECONDS
    return None if is_gone else RECHECK_SECONDS
