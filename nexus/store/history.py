"""Each run's history, written in the transaction that makes the change."""

from collections.abc import Sequence
from functools import cache

import sqlalchemy as sa

from nexus.runs.records import Event
from nexus.runs.stages import Stage
from nexus.store.database import Transaction, in_chunks
from nexus.store.schema import history, runs

Cursor = tuple[int, int]
START: Cursor = (0, 0)

_EVENTS = sa.select(
    runs.c.id, history.c.at, history.c.stage, history.c.message, history.c.transaction_id, history.c.id
).join_from(history, runs, history.c.run_seq == runs.c.seq)


def append(tx: Transaction, run_ids: Sequence[str], message: str, *, unless_finished: bool = False) -> None:
    """Record `message` with the stage that each run now has.

    News of a Job can arrive after the algorithm's own report; `unless_finished` keeps it from
    following the ending in the history.
    """
    for chunk in in_chunks(run_ids):
        tx.execute(
            _append_statement(tx.is_postgresql, unless_finished),
            {"ids": chunk, "now": tx.now, "text": message},
        )


def of_run(tx: Transaction, run_id: str) -> list[Event]:
    rows = tx.execute(_EVENTS.where(runs.c.id == run_id).order_by(history.c.id))
    return [Event(row[0], row[1], Stage(row[2]), row[3]) for row in rows]


def after(tx: Transaction, cursor: Cursor, limit: int) -> tuple[list[Event], Cursor]:
    """The next events of all runs, and the cursor to go on from. None is ever skipped.

    PostgreSQL hands out ids before commit, so a low id can appear after a high one was read. Events
    are therefore ordered by transaction, and held back until every older transaction has ended.
    """
    if tx.is_postgresql:
        position = (history.c.transaction_id, history.c.id)
        oldest_open = sa.literal_column(
            "pg_snapshot_xmin(pg_current_snapshot())::text::bigint", sa.BigInteger
        )
        query = _EVENTS.where(sa.tuple_(*position) > cursor, position[0] < oldest_open).order_by(*position)
    else:  # One writer at a time, so ids are in commit order.
        query = _EVENTS.where(history.c.id > cursor[1]).order_by(history.c.id)
    rows = tx.execute(query.limit(limit)).all()
    events = [Event(row[0], row[1], Stage(row[2]), row[3]) for row in rows]
    return events, (rows[-1][4] or 0, rows[-1][5]) if rows else cursor


@cache
def _append_statement(is_postgresql: bool, unless_finished: bool) -> sa.Insert:
    transaction_id = sa.literal_column(
        "pg_current_xact_id()::text::bigint" if is_postgresql else "NULL", sa.BigInteger
    )
    changed = sa.select(
        transaction_id,
        runs.c.seq,
        sa.bindparam("now", type_=sa.Double),
        runs.c.stage,
        sa.bindparam("text", type_=history.c.message.type),
    ).where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
    if unless_finished:
        changed = changed.where(runs.c.finished_at.is_(None))
    return history.insert().from_select(["transaction_id", "run_seq", "at", "stage", "message"], changed)
