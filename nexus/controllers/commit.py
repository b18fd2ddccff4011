"""Commit: record what came of a batch of creates, for the attempts that still wait for a Job."""

from collections.abc import Mapping

import structlog

from nexus.runs import outcomes
from nexus.runs.records import AttemptId
from nexus.runs.stages import AttemptState
from nexus.runtime.context import Context
from nexus.shards.protocol import JobRefused, Shard, ShardUnavailable
from nexus.store.database import Transaction
from nexus.store.queries import attempts
from nexus.store.transitions.attempts import observe
from nexus.store.transitions.finish import finish

log = structlog.get_logger()

RETRY_SECONDS = (1, 2, 4, 8, 15)

# A create gives the Job's UID, the reason why there is no Job, or None if no Job is wanted any more.
Launched = str | JobRefused | ShardUnavailable | None


def commit(
    context: Context, shard: Shard, results: Mapping[AttemptId, Launched], versions: Mapping[AttemptId, str]
) -> dict[AttemptId, str]:
    """Return the UIDs of the Jobs that came too late, because their attempts were cancelled or withdrawn."""
    unwanted: dict[AttemptId, str] = {}

    def record(some: list[AttemptId]) -> None:
        unwanted.update(
            context.write_together(_record, shard, {each: results[each] for each in some}, versions)
        )

    context.quarantine.handle("commit", list(results), lambda attempt: attempt.job_name, record)
    if failed := [attempt for attempt, result in results.items() if not isinstance(result, str)]:
        run_id, reason = failed[0].run_id, str(results[failed[0]])
        log.warning("jobs_not_created", shard=shard.terms.name, count=len(failed), run=run_id, reason=reason)
    return unwanted


def _record(
    tx: Transaction, shard: Shard, results: Mapping[AttemptId, Launched], versions: Mapping[AttemptId, str]
) -> dict[AttemptId, str]:
    recorded = attempts.lock(tx, [attempt.run_id for attempt in results])
    uids, unwanted, postponed, ended, refusals = {}, {}, {}, [], {}
    for attempt, result in results.items():
        current = recorded.get(attempt)
        if current is None or current.state is not AttemptState.ASSIGNED:
            # The supervisor may have recorded this very Job, having seen it in the watch.
            if isinstance(result, str) and not (current and current.job_uid == result):
                unwanted[attempt] = result
            continue
        match result:
            case str():
                uids[attempt] = result
            case ShardUnavailable():
                postponed[attempt] = str(result), RETRY_SECONDS[: current.failed_launches + 1][-1]
            case JobRefused():
                has_run = current.has_run_before
                refusals[attempt.run_id] = outcomes.refused(shard.terms.name, str(result), has_run=has_run)
                ended.append(attempt)
            case None:
                ended.append(attempt)
    observe.record_jobs(tx, uids, recorded, have_started=shard.starts_at_once)
    observe.note_versions(
        tx,
        {
            each: versions[each]
            for each in results.keys() & versions.keys() - unwanted.keys() - postponed.keys()
        },
    )
    observe.postpone_launches(tx, postponed)
    observe.mark_ended(tx, dict.fromkeys(ended, 0), recorded)
    finish(tx, refusals)
    return unwanted
