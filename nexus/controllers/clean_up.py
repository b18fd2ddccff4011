"""Clean up: delete a Job at once if it is to stop, or else when it is due and its log is stored."""

from concurrent.futures import Executor
from functools import partial

import structlog

from nexus.controllers.logs import LogCollector
from nexus.controllers.marking import mark_jobs
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.runtime.context import AT_ONCE, Context, Controller, Pause
from nexus.runtime.quarantine import RETRY_SECONDS
from nexus.shards.protocol import Shard, ShardUnavailable
from nexus.store.queries.work import removals
from nexus.store.queries.work.removals import Removal
from nexus.store.transitions.attempts.remove import mark_removed

log = structlog.get_logger()

BATCH = 64
RECHECK_SECONDS = 0.5
OUTAGE_SECONDS = 10


def clean_up(context: Context, shard: Shard, calls: Executor, logs: LogCollector) -> Pause:
    mark_jobs(context, shard, calls)
    batch = int(min(BATCH, shard.calls_per_second))
    found = context.database.read(removals.due, shard.terms.name, batch + context.quarantine.size("removals"))
    due = [each for each in found if not context.quarantine.holds("removals", each.attempt.job_name)]
    if not due:
        return None
    attempts = [removal.attempt for removal in due]
    waits = dict(zip(attempts, calls.map(partial(_try_removal, context, shard, logs), due), strict=True))

    def settle(which: list[AttemptId]) -> None:
        removed = [attempt for attempt in which if waits[attempt] is None]
        retry_in = {attempt: wait for attempt in which if (wait := waits[attempt])}
        context.write_together(mark_removed, removed, retry_in)

    context.quarantine.handle("removals", attempts, lambda attempt: attempt.job_name, settle)
    if any(removal.needs_log and waits[removal.attempt] is None for removal in due):
        context.notifier.notify(Controller.LOGS, shard.terms.name)
    return AT_ONCE if len(due) >= batch else RECHECK_SECONDS


def _try_removal(context: Context, shard: Shard, logs: LogCollector, removal: Removal) -> float | None:
    """Return None once the Job is gone, and until then the seconds to wait before trying again."""
    if removal.stays_for is not None:
        return max(removal.stays_for, RECHECK_SECONDS)
    with context.quarantine.guard("clean-up", removal.attempt.job_name):
        return _remove(shard, removal) if logs.lets_go(removal) else RECHECK_SECONDS
    return RETRY_SECONDS


def _remove(shard: Shard, removal: Removal) -> float | None:
    name, jobs = removal.attempt.job_name, shard.within(removal.namespace)
    try:
        if removal.job_uid:
            is_gone = jobs.remove(name, removal.job_uid, removal.propagation)
        else:  # A create may have got through unrecorded.
            found = jobs.find(removal.attempt)
            is_gone = found is None or jobs.remove(name, found.uid, Propagation.BACKGROUND)
    except ShardUnavailable as error:
        log.warning("job_not_removed", shard=shard.terms.name, job=name, reason=str(error))
        return OUTAGE_SECONDS
    return None if is_gone else RECHECK_SECONDS
