"""Putting a run back in its queue after its Job has ended without an outcome."""

from collections.abc import Sequence

from msgspec import Struct

from nexus.runs.jobs import JobState
from nexus.runs.records import RetryBudget
from nexus.runs.stages import LIVE, AttemptState, Stage
from nexus.store.database import Transaction
from nexus.store.queries import history, logs
from nexus.store.queries.recommendations import MemoryRecommendation
from nexus.store.queries.runs import back_in_line
from nexus.store.schema import runs
from nexus.store.transitions import attempts as attempt_queries
from nexus.store.transitions.resizing import Change
from nexus.store.transitions.submissions import keep_configurations


class Restart(Struct, frozen=True):
    job: JobState
    change: Change
    retry_budget: RetryBudget
    recommendation: MemoryRecommendation | None = None


def restart(tx: Transaction, restarts: Sequence[Restart]) -> None:
    """Withdraw each attempt, and put its run back in line. Not if it has ended, or the Job is not its own."""
    recorded = attempt_queries.lock(tx, [each.job.attempt.run_id for each in restarts])
    for each in restarts:
        job, change, attempt = each.job, each.change, recorded[each.job.attempt]
        if attempt.state not in LIVE or attempt.run_is_final or attempt.job_uid not in (None, job.uid):
            continue
        attempt_queries.change(
            tx,
            attempt_queries.CHANGE_LIVE,
            [job.attempt],
            **dict.fromkeys(("due_at", "kept_until", "ended_at"), tx.now),
            **dict.fromkeys(("claimed_by", "result", "result_due_at")),
            state=AttemptState.WITHDRAWN,
            job_uid=job.uid,
            started_at=attempt.started_at or tx.now,
            needs_log=True,
            note=job.condition and job.condition.text,
            reason_code=job.condition and job.condition.kind,
        )
        if job.condition and job.condition.last_lines:
            logs.keep_last_lines(tx, {job.attempt: job.condition.last_lines})
        keep_configurations(tx, [change.configuration])
        back = (
            runs.update()
            .where(runs.c.id == job.attempt.run_id)
            .values(
                stage=Stage.RUNNING,
                **back_in_line(change.lane),
                configuration_id=change.configuration.id,
                retries_left=each.retry_budget.retries,
                seconds_left=each.retry_budget.seconds,
                modified_at=tx.now,
            )
        )
        tx.execute(
            back.values(memory_recommendation=each.recommendation.document) if each.recommendation else back
        )
        history.append(tx, [job.attempt.run_id], change.message)
