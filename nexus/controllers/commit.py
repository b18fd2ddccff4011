"""Commit: record what came of a batch of creates, for the attempts that are still ours."""

from collections.abc import Sequence

import structlog

from nexus.runs import outcomes
from nexus.runs.stages import AttemptState
from nexus.runtime.context import Context, Controller
from nexus.shards.protocol import JobRefused, ShardUnavailable
from nexus.store.database import Transaction
from nexus.store.transitions import attempts, endings, launches, telemetry
from nexus.store.transitions.launches import Claim

log = structlog.get_logger()

RETRY_SECONDS = (1, 2, 4, 8, 15)

# The Job's UID, why there is none, or None if none is wanted any more.
Launched = str | JobRefused | ShardUnavailable | None


def commit(context: Context, shard: str, results: Sequence[tuple[Claim, Launched]]) -> None:
    context.quarantine.handle(
        "commit",
        results,
        lambda each: each[0].attempt.job_name,
        lambda some: context.announce(context.write(_record, shard, some)),
    )
    if failures := [(claim, result) for claim, result in results if not isinstance(result, str)]:
        claim, result = failures[0]
        log.warning(
            "jobs_not_created", shard=shard, count=len(failures), run=claim.run.id, reason=str(result)
        )
        context.notifier.notify(Controller.SCHEDULE)


def _record(tx: Transaction, shard: str, results: Sequence[tuple[Claim, Launched]]) -> endings.Endings:
    recorded = attempts.lock(tx, [claim.run.id for claim, _ in results])
    uids, ended, refusals = {}, [], {}
    for claim, result in results:
        current = recorded[claim.attempt]
        # Cancelled, adopted by the watch, or taken over. If a Job is now unwanted, the watch removes it.
        if (
            current.state is not AttemptState.ASSIGNED
            or not current.claimed_by
            or current.claims != claim.count
        ):
            continue
        match result:
            case str():
                uids[claim.attempt] = result
            case ShardUnavailable():
                launches.release(tx, claim.attempt, str(result), RETRY_SECONDS[: claim.count][-1])
            case JobRefused():
                refusals[claim.run.id] = outcomes.refused(shard, str(result), has_run=current.has_run_before)
                ended.append(claim.attempt)
            case None:
                ended.append(claim.attempt)
    launches.record_jobs(tx, uids)
    telemetry.launched(tx, shard, {attempt: recorded[attempt].assigned_at for attempt in uids})
    attempts.mark_ended(tx, ended, keep_seconds=0)
    return endings.finish(tx, refusals)
