"""An attempt from its recorded Job to that Job's removal."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.records import AttemptId
from nexus.runs.stages import AWAITING_REMOVAL, LIVE, WITH_LIVE_JOB, AttemptState, Propagation
from nexus.store import history
from nexus.store.database import Transaction, in_chunks
from nexus.store.schema import attempts, runs


class Recorded(Struct, frozen=True):
    state: AttemptState
    shard: str
    job_uid: str | None
    note: str | None
    claimed_by: str | None
    claims: int


class Removal(Struct, frozen=True):
    attempt: AttemptId
    job_uid: str | None
    propagation: Propagation


# Matches the attempt that `key_of` names.
IS_ATTEMPT = (
    attempts.c.run_seq == sa.select(runs.c.seq).where(runs.c.id == sa.bindparam("of_run")).scalar_subquery()
) & (attempts.c.number == sa.bindparam("of_number"))


def _is_in(states: Sequence[AttemptState]) -> sa.ColumnElement[bool]:
    # Spelt out, because a statement that runs for many rows cannot expand a list.
    return attempts.c.state.in_([sa.literal(state.value) for state in states])


# The run is locked before its attempt, here as in a cancel, so that the two cannot deadlock.
_LOCK = (
    sa.select(runs.c.id, attempts.c.number, *(attempts.c[name] for name in Recorded.__struct_fields__))
    .join_from(runs, attempts)
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
    .order_by(runs.c.seq)
    .with_for_update(key_share=True)
)
_CHANGE_LIVE = attempts.update().where(IS_ATTEMPT, _is_in(LIVE))
_CHANGE_AWAITING_REMOVAL = attempts.update().where(IS_ATTEMPT, _is_in(AWAITING_REMOVAL))

_child = runs.alias("child")
_DUE_FOR_REMOVAL = (
    sa.select(
        runs.c.id,
        attempts.c.number,
        attempts.c.job_uid,
        attempts.c.propagation,
        sa.exists().where(_child.c.parent_id == runs.c.id, ~runs.c.refuses_children).label("spares_children"),
    )
    .join_from(attempts, runs)
    .where(_is_in(AWAITING_REMOVAL), attempts.c.shard == sa.bindparam("shard"))
    .where(attempts.c.due_at <= sa.bindparam("now"))
    .order_by(attempts.c.state.desc(), attempts.c.due_at)  # Running Jobs before ended ones.
    .limit(sa.bindparam("limit"))
)
_PARENTS_OF_LAUNCHES = (
    sa.select(runs.c.parent_id)
    .join_from(attempts, runs)
    .where(attempts.c.state == AttemptState.ASSIGNED, attempts.c.shard == sa.bindparam("shard"))
    .where(attempts.c.claimed_by.is_not(None))
)


def key_of(attempt: AttemptId) -> dict[str, Any]:
    return {"of_run": attempt.run_id, "of_number": attempt.number}


def lock(tx: Transaction, run_ids: Sequence[str]) -> dict[AttemptId, Recorded]:
    """The attempts of these runs, which nobody else can change until the transaction ends."""
    return {
        AttemptId(row.id, row.number): Recorded(AttemptState(row.state), *row[3:])
        for chunk in in_chunks(run_ids)
        for row in tx.execute(_LOCK, {"ids": chunk})
    }


def with_live_jobs(tx: Transaction, shard: str) -> dict[AttemptId, str]:
    query = sa.select(runs.c.id, attempts.c.number, attempts.c.job_uid).join_from(attempts, runs)
    query = query.where(attempts.c.shard == shard, _is_in(WITH_LIVE_JOB))
    return {AttemptId(row.id, row.number): row.job_uid for row in tx.execute(query)}


def mark_started(tx: Transaction, started: Collection[AttemptId]) -> None:
    _change(tx, _CHANGE_LIVE, started, state=AttemptState.STARTED, started_at=tx.now)
    history.append(
        tx, [attempt.run_id for attempt in started], "The algorithm started.", unless_finished=True
    )


def set_notes(tx: Transaction, notes: Mapping[AttemptId, str | None]) -> None:
    if notes:
        tx.execute(_CHANGE_LIVE, [{**key_of(attempt), "note": note} for attempt, note in notes.items()])


def mark_ended(tx: Transaction, ended: Collection[AttemptId], remove_in: float) -> None:
    due_at = tx.now + remove_in
    _change(
        tx, _CHANGE_LIVE, ended, state=AttemptState.ENDED, ended_at=tx.now, due_at=due_at, claimed_by=None
    )


def due_for_removal(tx: Transaction, shard: str, limit: int) -> list[Removal]:
    due = tx.execute(_DUE_FOR_REMOVAL, {"shard": shard, "now": tx.now, "limit": limit}).all()
    # A child's Job being created may name one of these as its owner. If that were gone by then,
    # Kubernetes would collect the child.
    launching = set(tx.execute(_PARENTS_OF_LAUNCHES, {"shard": shard}).scalars()) if due else set()
    return [
        Removal(
            AttemptId(row.id, row.number),
            row.job_uid,
            Propagation.ORPHAN
            if row.spares_children
            else Propagation(row.propagation or Propagation.BACKGROUND),
        )
        for row in due
        if row.id not in launching
    ]


def settle_removals(
    tx: Transaction, removed: Collection[AttemptId], retry_in: Mapping[AttemptId, float]
) -> None:
    finish = _CHANGE_AWAITING_REMOVAL.values(ended_at=sa.func.coalesce(attempts.c.ended_at, tx.now))
    _change(tx, finish, removed, state=AttemptState.REMOVED, due_at=None)
    for attempt, seconds in retry_in.items():
        _change(tx, _CHANGE_AWAITING_REMOVAL, [attempt], due_at=tx.now + seconds)


def _change(tx: Transaction, statement: sa.Update, which: Collection[AttemptId], **values: Any) -> None:
    if which:
        tx.execute(statement, [key_of(attempt) | values for attempt in which])
