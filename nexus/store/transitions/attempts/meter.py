"""Meter: add what ended attempts have held to the sums of usage, once, and before they are deleted."""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.runs.accounting.usage import GROUPS, ended_provisionally, seconds_by_step
from nexus.store.database import Transaction
from nexus.store.queries.fleet.usage import RESOURCES, UNMETERED, Sums, add, amounts_held, periods_of
from nexus.store.schema import IS_UNMETERED, attempts, runs, usage

_WITH_KEYS = UNMETERED.add_columns(attempts.c.run_seq, attempts.c.number)
_MARK = attempts.update().where(
    attempts.c.run_seq == sa.bindparam("of_seq"), attempts.c.number == sa.bindparam("of_number")
)


def runs_to_meter(tx: Transaction, limit: int) -> list[int]:
    query = sa.select(attempts.c.run_seq).where(sa.text(IS_UNMETERED), attempts.c.ended_at.is_not(None))
    return sorted(set(tx.execute(query.limit(limit)).scalars()))


def meter_ended(tx: Transaction, seqs: Sequence[int]) -> None:
    # The runs are locked first and in order, as in every other transition.
    tx.execute(
        sa.select(runs.c.seq).where(runs.c.seq.in_(seqs)).order_by(runs.c.seq).with_for_update(key_share=True)
    )
    _meter(tx, attempts.c.run_seq.in_(seqs) & attempts.c.ended_at.is_not(None))


def meter_all(tx: Transaction, seqs: Sequence[int]) -> None:
    """The caller has locked these runs, and is about to delete them."""
    _meter(tx, attempts.c.run_seq.in_(seqs))


def stop_counting(tx: Transaction, at: float | None) -> None:
    """Count each running attempt only up to that time, or else to the last change of any run.

    After a restore its Job may be long gone, and would count until its absence is noticed.
    """
    end = at or tx.execute(sa.select(sa.func.max(runs.c.modified_at))).scalar() or tx.now
    is_running = attempts.c.ended_at.is_(None) & (
        attempts.c.started_at.is_not(None) | attempts.c.spans.is_not(None)
    )
    changes = [
        {
            "of_seq": row.run_seq,
            "of_number": row.number,
            "spans": ended_provisionally(row.spans, row.started_at, end),
        }
        for row in tx.execute(_WITH_KEYS.where(is_running)).all()
    ]
    if changes:
        tx.execute(_MARK, changes)


def _meter(tx: Transaction, which: sa.ColumnElement[bool]) -> None:
    if not (rows := tx.execute(_WITH_KEYS.where(which)).all()):
        return
    sums: Sums = {}
    for row in rows:
        for period in periods_of(row, tx.now):
            for step, seconds in seconds_by_step(*period):
                add(sums, (step, *row[: len(GROUPS)]), amounts_held(row.requests), seconds)
    tx.execute(_MARK, [{"of_seq": row.run_seq, "of_number": row.number, "is_metered": True} for row in rows])
    if sums:
        insert, keys = tx.upsert(usage), ("at", *GROUPS)
        increased = {name: usage.c[name] + insert.excluded[name] for name in RESOURCES}
        tx.execute(
            insert.on_conflict_do_update(index_elements=keys, set_=increased),
            [dict(zip((*keys, *RESOURCES), (*key, *sums[key]), strict=True)) for key in sorted(sums)],
        )
