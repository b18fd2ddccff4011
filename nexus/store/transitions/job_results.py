"""Jobs' verdicts, from when they are seen to when they end their runs."""

from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from nexus.runs.outcomes import UNREADABLE_JOB_RESULT, Outcome
from nexus.runs.records import AttemptId
from nexus.runs.stages import AttemptState
from nexus.store.database import Transaction
from nexus.store.schema import attempts, runs, storable
from nexus.store.transitions import endings
from nexus.store.transitions.attempts import CHANGE_LIVE, IS_ATTEMPT, change, key_of, lock, stop

_HELD = (
    sa.select(runs.c.id, attempts.c.number, attempts.c.shard, attempts.c.state)
    .add_columns(attempts.c.result, attempts.c.result_due_at)
    .join_from(attempts, runs)
    .where(attempts.c.result_due_at.is_not(None))
)
_EARLIEST = (
    _HELD.with_only_columns(runs.c.id, attempts.c.result_due_at)
    .order_by(attempts.c.result_due_at)
    .limit(sa.bindparam("limit"))
)
_DUE = _HELD.where(
    runs.c.id.in_(sa.bindparam("ids", expanding=True)), attempts.c.result_due_at <= sa.bindparam("now")
)
_HOLD = CHANGE_LIVE.values(
    result=sa.func.coalesce(sa.bindparam("outcome", type_=attempts.c.result.type), attempts.c.result)
)
_CHANGE = attempts.update().where(IS_ATTEMPT)


class Held(msgspec.Struct, frozen=True):
    attempt: AttemptId
    outcome: Outcome | None  # None keeps the one that is held already.
    due_at: float


def hold(tx: Transaction, verdicts: Sequence[Held]) -> None:
    if verdicts:
        rows = [
            key_of(held.attempt)
            | {"outcome": held.outcome and _encode(held.outcome)}
            | {"result_due_at": held.due_at}
            for held in verdicts
        ]
        tx.execute(_HOLD, rows)


def earliest(tx: Transaction, limit: int) -> dict[str, float]:
    """When each is due, by run."""
    return {row.id: row.result_due_at for row in tx.execute(_EARLIEST, {"limit": limit})}


def apply_due(tx: Transaction, run_ids: Sequence[str]) -> endings.Endings:
    """A run that has reported is final already, and that is how its report beats the verdict."""
    lock(tx, run_ids)
    due = tx.execute(_DUE, {"ids": run_ids, "now": tx.now}).all()
    which = [AttemptId(row.id, row.number) for row in due]
    change(tx, _CHANGE, which, result=None, result_due_at=None)
    # A Job that has not ended by now never will: its pod cannot start, hangs, or has a sidecar.
    stop(tx, which)
    ended = endings.finish(tx, {row.id: _decode(row.result) for row in due})
    ended.shards_to_clean_up.update(row.shard for row in due if row.state != AttemptState.ENDED)
    return ended


def _encode(outcome: Outcome) -> str:
    fields = msgspec.to_builtins(outcome).items()
    return msgspec.json.encode({name: value and storable(value) for name, value in fields}).decode()


def _decode(document: str | None) -> Outcome:
    try:
        return msgspec.json.decode(document or "", type=Outcome)
    except msgspec.DecodeError:
        return UNREADABLE_JOB_RESULT
