"""An attempt from its recorded Job to that Job's end."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.jobs import Reason
from nexus.runs.records import AttemptId
from nexus.runs.stages import LIVE, WITH_LIVE_JOB, AttemptState
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries import history
from nexus.store.schema import attempts, runs


class Recorded(Struct, frozen=True):
    state: AttemptState
    shard: str
    job_uid: str | None
    note: str | None
    claimed_by: str | None
    claims: int
    reason_code: str | None
    result_due_at: float | None
    kept_until: float | None
    assigned_at: float | None
    launched_at: float | None
    started_at: float | None
    failures: int
    configuration_id: str
    is_restored: bool  # Whether its run is held since a restore of the database.
    has_run_before: bool  # Whether an earlier attempt started.
    run_is_final: bool

    @property
    def may_report(self) -> bool:
        return self.state in LIVE or (self.state is AttemptState.ENDED and self.result_due_at is not None)


# Matches the attempt that `key_of` names.
IS_ATTEMPT = (
    attempts.c.run_seq == sa.select(runs.c.seq).where(runs.c.id == sa.bindparam("of_run")).scalar_subquery()
) & (attempts.c.number == sa.bindparam("of_number"))


def is_in(states: Sequence[AttemptState]) -> sa.ColumnElement[bool]:
    # Spelt out, because a statement that runs for many rows cannot expand a list.
    return attempts.c.state.in_([sa.literal(state.value) for state in states])


_RECORDED = (
    sa.select(
        runs.c.id,
        attempts.c.number,
        *(attempts.c[name] for name in Recorded.__struct_fields__[:-4]),
        runs.c.configuration_id,
        runs.c.restored_at.is_not(None),
        runs.c.retries_left.is_not(None),
        runs.c.finished_at.is_not(None),
    )
    .join_from(runs, attempts)
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
)
# The run is locked before its attempt, here as in a cancel, so that the two cannot deadlock.
_LOCK = _RECORDED.order_by(runs.c.seq).with_for_update(key_share=True)
CHANGE_LIVE = attempts.update().where(IS_ATTEMPT, is_in(LIVE))
_SIGN_OF_LIFE = CHANGE_LIVE.values(
    started_at=sa.func.coalesce(attempts.c.started_at, sa.bindparam("now")),
    needs_log=True,
    note=None,
    reason_code=None,
)


def key_of(attempt: AttemptId) -> dict[str, Any]:
    return {"of_run": attempt.run_id, "of_number": attempt.number}


def of_runs(tx: Transaction, run_ids: Sequence[str]) -> dict[AttemptId, Recorded]:
    return _read(tx, _RECORDED, run_ids)


def lock(tx: Transaction, run_ids: Sequence[str]) -> dict[AttemptId, Recorded]:
    """The attempts of these runs, which nobody else can change until the transaction ends."""
    return _read(tx, _LOCK, run_ids)


def with_live_jobs(tx: Transaction, shard: str) -> dict[AttemptId, str]:
    query = sa.select(runs.c.id, attempts.c.number, attempts.c.job_uid).join_from(attempts, runs)
    query = query.where(attempts.c.shard == shard, is_in(WITH_LIVE_JOB))
    return {AttemptId(row.id, row.number): row.job_uid for row in tx.execute(query)}


def mark_started(tx: Transaction, started: Collection[AttemptId]) -> None:
    change(tx, CHANGE_LIVE, started, state=AttemptState.STARTED, started_at=tx.now, needs_log=True)
    history.append(
        tx, [attempt.run_id for attempt in started], "The algorithm started.", unless_finished=True
    )


def note_sign_of_life(tx: Transaction, attempt: AttemptId) -> bool:
    """Its process is running, whatever its shard has told us. False if the attempt is no longer live."""
    return bool(tx.execute(_SIGN_OF_LIFE, key_of(attempt) | {"now": tx.now}).rowcount)


def set_failures(tx: Transaction, counts: Mapping[AttemptId, int]) -> None:
    if counts:
        tx.execute(CHANGE_LIVE, [key_of(attempt) | {"failures": count} for attempt, count in counts.items()])


def set_note(
    tx: Transaction, which: Collection[AttemptId], note: str | None, reason_code: Reason | None
) -> None:
    change(tx, CHANGE_LIVE, which, note=note, reason_code=reason_code, condition_since=reason_code and tx.now)


def mark_ended(tx: Transaction, ended: Collection[AttemptId], keep_seconds: float) -> None:
    """Clean-up is due at once, to store the log, and again when the Job has been kept long enough."""
    times = {"ended_at": tx.now, "due_at": tx.now, "kept_until": tx.now + keep_seconds}
    change(tx, CHANGE_LIVE, ended, state=AttemptState.ENDED, claimed_by=None, **times)


def stop(tx: Transaction, which: Collection[AttemptId]) -> None:
    """Their Jobs are deleted at the next clean-up."""
    change(
        tx, CHANGE_LIVE, which, state=AttemptState.STOPPING, claimed_by=None, due_at=tx.now, kept_until=tx.now
    )


def withdraw(tx: Transaction, which: Collection[AttemptId]) -> None:
    """Their runs go on without them."""
    times = dict.fromkeys(("due_at", "kept_until", "ended_at"), tx.now)
    change(tx, CHANGE_LIVE, which, state=AttemptState.WITHDRAWN, claimed_by=None, **times)


def change(tx: Transaction, statement: sa.Update, which: Collection[AttemptId], **values: Any) -> None:
    if which:
        tx.execute(statement, [key_of(attempt) | values for attempt in which])


def _read(tx: Transaction, query: sa.Executable, run_ids: Sequence[str]) -> dict[AttemptId, Recorded]:
    return {
        AttemptId(row.id, row.number): Recorded(AttemptState(row.state), *row[3:])
        for chunk in in_chunks(run_ids)
        for row in tx.execute(query, {"ids": chunk})
    }
