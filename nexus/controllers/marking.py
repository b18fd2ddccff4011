"""Mark the Jobs of runs that have ended by a report, so that their shard does not retry them."""

from concurrent.futures import Executor

import structlog

from nexus.runs.records import AttemptId
from nexus.runtime.context import Context, Controller
from nexus.shards.protocol import Shard, ShardUnavailable
from nexus.store.queries.work import removals
from nexus.store.transitions import observe

log = structlog.get_logger()

BATCH = 128


def mark_finished_jobs(context: Context, shard: Shard, calls: Executor) -> None:
    name, batch = shard.terms.name, int(min(BATCH, shard.calls_per_second))
    jobs = context.database.read(removals.unmarked, name, batch + context.quarantine.size("marking"))

    def mark(attempt: AttemptId) -> bool | None:
        """Return whether the Job could be marked, or None if that has to be tried again."""
        with context.quarantine.guard("marking", attempt.job_name):
            try:
                uid, namespace = jobs[attempt]
                return not uid or shard.within(namespace).mark_finished(attempt, uid)
            except ShardUnavailable as error:
                log.debug("job_not_marked", shard=name, job=attempt.job_name, reason=str(error))
        return None

    due = [attempt for attempt in jobs if not context.quarantine.holds("marking", attempt.job_name)]
    answers = dict(zip(due, calls.map(mark, due), strict=True))
    done = [attempt for attempt, answer in answers.items() if answer]
    refused = [attempt for attempt, answer in answers.items() if answer is False]
    if done or refused:
        context.write_together(observe.settle_marks, done, refused)
    if len(done) + len(refused) >= batch:
        context.notifier.notify(Controller.CLEAN_UP, name)
