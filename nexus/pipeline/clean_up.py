"""Clean up: delete the Jobs of cancelled attempts at once, and those of ended ones when they are due."""

from concurrent.futures import Executor
from functools import partial

import structlog

from nexus.pipeline.context import Context, Duty
from nexus.runs.stages import Propagation
from nexus.shards.protocol import Shard, ShardUnavailable
from nexus.store import attempts
from nexus.store.attempts import Removal

log = structlog.get_logger()

BATCH = 64
RECHECK_SECONDS = 0.5
OUTAGE_SECONDS = 10


def clean_up(context: Context, shard: Shard, calls: Executor) -> bool:
    """Return True if more may be due."""
    due = context.database.read(attempts.due_for_removal, shard.terms.name, BATCH)
    if not due:
        return False
    waits = dict(
        zip((removal.attempt for removal in due), calls.map(partial(_remove, shard), due), strict=True)
    )
    removed = [attempt for attempt, wait in waits.items() if wait is None]
    context.database.write(
        attempts.settle_removals, removed, {attempt: wait for attempt, wait in waits.items() if wait}
    )
    context.signals.nudge(Duty.SCHEDULE)
    return True


def _remove(shard: Shard, removal: Removal) -> float | None:
    """None once the Job is gone; until then, the seconds to wait before trying again."""
    try:
        if removal.job_uid:
            is_gone = shard.remove(removal.attempt, removal.job_uid, removal.propagation)
        else:  # A create may have got through unrecorded.
            found = shard.find(removal.attempt)
            is_gone = found is None or shard.remove(removal.attempt, found.uid, Propagation.BACKGROUND)
    except ShardUnavailable as error:
        log.warning(
            "job_not_removed", shard=shard.terms.name, job=removal.attempt.job_name, reason=str(error)
        )
        return OUTAGE_SECONDS
    return None if is_gone else RECHECK_SECONDS
