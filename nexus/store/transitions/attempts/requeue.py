"""Requeue: withdraw runs' attempts, and put the runs back in their queues. Clean-up deletes the old Jobs."""

from collections.abc import Sequence

import sqlalchemy as sa
from msgspec import Struct

from nexus.admission.moves import Placed
from nexus.runs.events import EventKind
from nexus.runs.records import AttemptId, RetryBudget
from nexus.runs.stages import LIVE, AttemptState
from nexus.store.database import Transaction
from nexus.store.queries import history
from nexus.store.queries.attempts import IS_ATTEMPT, is_in, key_of, lock
from nexus.store.queries.recommendations import MemoryRecommendation
from nexus.store.queries.work import moves
from nexus.store.schema import attempts, runs
from nexus.store.transitions.accept import keep_configurations
from nexus.templates.configuration import Configuration

_WITHDRAW = (
    attempts.update()
    .where(IS_ATTEMPT, is_in(LIVE))
    .values(state=AttemptState.WITHDRAWN, result=None, result_due_at=None)
)
_LANE, _IS_RESTORED = sa.bindparam("to_lane", type_=sa.Text), runs.c.restored_at.is_not(None)
# A run that waits for an operator after a restore goes behind its gate instead.
IN_LANE = {"lane": sa.case((~_IS_RESTORED, _LANE)), "gated_lane": sa.case((_IS_RESTORED, _LANE))}


def _given_or_kept(name: str) -> sa.ColumnElement[object]:
    return sa.func.coalesce(sa.bindparam(f"new_{name}", type_=runs.c[name].type), runs.c[name])


_BACK_IN_LINE = (
    runs.update()
    .where(runs.c.id == sa.bindparam("of_run"))
    .values(IN_LANE)
    .values(
        {
            name: _given_or_kept(name)
            for name in ("configuration_id", "memory_recommendation", "retries_left", "seconds_left")
        }
    )
)
_PAUSE = (
    runs.update()
    .where(runs.c.id == sa.bindparam("of_run"))
    .values(gated_lane=sa.func.coalesce(runs.c.lane, runs.c.gated_lane), lane=None, has_slot_of=None)
)


class Requeue(Struct, frozen=True):
    """An attempt to withdraw. The run keeps whatever is None here as it was."""

    attempt: AttemptId
    shard: str
    lane: str
    message: str
    retry_budget: RetryBudget | None = None
    configuration: Configuration | None = None
    recommendation: MemoryRecommendation | None = None
    pause: float = 0  # The run waits behind its gate for so many seconds first.


class Withdrawal(Struct, frozen=True):
    """The dispatcher's decision to take a run off its shard, with the attempt as the dispatcher read it."""

    attempt: Placed
    lane: str
    retry_budget: RetryBudget | None
    move_reason: str
    pause: float = 0


def requeue(tx: Transaction, requeues: Sequence[Requeue]) -> None:
    """The caller has locked the attempts, and has seen that they are live and their runs unfinished."""
    if not requeues:
        return
    times = dict.fromkeys(("due_at", "kept_until", "ended_at"), tx.now)
    tx.execute(_WITHDRAW, [key_of(each.attempt) | times for each in requeues])
    put_back(tx, requeues)
    tx.effects.shards_to_clean_up.update(each.shard for each in requeues)


def put_back(tx: Transaction, requeues: Sequence[Requeue]) -> None:
    """Return runs to their queues, once their attempts have been withdrawn or have ended."""
    keep_configurations(tx, [each.configuration for each in requeues if each.configuration])
    rows = [
        {
            "of_run": each.attempt.run_id,
            "to_lane": each.lane,
            "modified_at": tx.now,
            "new_configuration_id": each.configuration and each.configuration.id,
            "new_memory_recommendation": each.recommendation and each.recommendation.document,
            "new_retries_left": each.retry_budget and each.retry_budget.retries,
            "new_seconds_left": each.retry_budget and each.retry_budget.seconds,
        }
        for each in requeues
    ]
    tx.execute(_BACK_IN_LINE, rows)
    if pauses := [
        {"of_run": each.attempt.run_id, "review_at": tx.now + each.pause} for each in requeues if each.pause
    ]:
        tx.execute(_PAUSE, pauses)
        tx.effects.may_open_gates = True
    history.append_each(tx, EventKind.REQUEUED, {each.attempt.run_id: each.message for each in requeues})
    tx.effects.may_admit_more = True


def withdraw(tx: Transaction, withdrawals: Sequence[Withdrawal]) -> list[Withdrawal]:
    """Requeue and return those whose attempt is still as it was read. Others may have started or reported."""
    lock(tx, [each.attempt.id.run_id for each in withdrawals])
    current = moves.as_they_are(tx, [each.attempt.run_seq for each in withdrawals])
    done = [each for each in withdrawals if each.attempt in current]
    requeue(tx, list(map(_as_requeue, done)))
    return done


def _as_requeue(withdrawal: Withdrawal) -> Requeue:
    attempt = withdrawal.attempt
    message = f"Attempt {attempt.id.number} was withdrawn: {withdrawal.move_reason}."
    return Requeue(
        attempt.id, attempt.shard, withdrawal.lane, message, withdrawal.retry_budget, pause=withdrawal.pause
    )
