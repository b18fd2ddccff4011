"""Tell a shard which Jobs not to retry, since their runs have reported, and which to interrupt."""

from concurrent.futures import Executor

import structlog

from nexus.runs.records import AttemptId
from nexus.runtime.context import Context, Controller
from nexus.shards.protocol import Shard, ShardUnavailable
from nexus.store.queries.work import removals
from nexus.store.transitions.attempts import observe

log = structlog.get_logger()

BATCH = 128


def mark_jobs(context: Context, shard: Shard, calls: Executor) -> None:
    name, batch = shard.terms.name, int(min(BATCH, shard.calls_per_second))
    jobs = context.database.read(removals.unmarked, name, batch + context.quarantine.size("marking"))

    def mark(attempt: AttemptId) -> bool | None:
        """Return whether the Job could be marked, or None if that has to be tried again."""
        with context.quarantine.guard("marking", attempt.job_name):
            try:
                due = jobs[attempt]
                if due.job_uid and due.is_interrupted:
                    shard.within(due.namespace).interrupt(attempt, due.job_uid)
                if due.job_uid and due.is_finished:
                    return shard.within(due.namespace).mark_finished(attempt, due.job_uid)
                return True
            except ShardUnavailable as error:
                log.debug("job_not_marked", shard=name, job=attempt.job_name, reason=str(error))
        return None

    usable = [attempt for attempt in jobs if not context.quarantine.holds("marking", attempt.job_name)]
    answers = dict(zip(usable, calls.map(mark, usable), strict=True))
    done = [attempt for attempt, answer in answers.items() if answer]
    refused = [attempt for attempt, answer in answers.items() if answer is False]
    if done or refused:
        context.write_together(observe.settle_marks, done, refused)
    if len(done) + len(refused) >= batch:
        context.notifier.notify(Controller.CLEAN_UP, name)
