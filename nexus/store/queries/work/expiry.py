"""Runs, sweeps and objects that are due to be deleted."""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.store.database import Transaction
from nexus.store.queries.relations import needed
from nexus.store.schema import deleted_objects, results, runs, sweeps

MIN_SWEEP_SECONDS = 3600  # A sweep is stored before its first run.
_CUTOFF = sa.bindparam("cutoff", type_=sa.Double)
_earlier, _peer = runs.alias("earlier"), runs.alias("peer")


def _is_outside_sweep(run_id: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    is_peer = sa.exists().where(_peer.c.id == run_id, _peer.c.sweep_id == runs.c.sweep_id)
    return ~is_peer.correlate_except(_peer)


_EXPIRED_RUNS = (
    sa.select(runs.c.id)
    .where(runs.c.finished_at < _CUTOFF, ~sa.exists().where(sweeps.c.id == runs.c.sweep_id))
    .where(~needed.IS_BUSY, ~needed.is_needed(lambda _: sa.true()))
    # What came after the earlier run would, if it were retried, come after this one.
    .where(~sa.exists().where(_earlier.c.id == runs.c.retry_of))
    .order_by(runs.c.finished_at)
    .limit(sa.bindparam("limit"))
)
_IS_ROW = runs.c.sweep_id == sweeps.c.id
_EXPIRED_SWEEPS = (
    sa.select(sweeps.c.id)
    .where(sweeps.c.created_at < _CUTOFF - MIN_SWEEP_SECONDS)
    .where(~sa.exists().where(_IS_ROW, sa.func.coalesce(runs.c.finished_at, _CUTOFF) >= _CUTOFF))
    .where(~sa.exists().where(_IS_ROW, needed.IS_BUSY | needed.is_needed(_is_outside_sweep)))
    .limit(sa.bindparam("limit"))
)


def expired_runs(tx: Transaction, cutoff: float, limit: int) -> list[str]:
    """A sweep's runs are among them only once `delete_expired_sweeps` has taken the sweep itself."""
    return list(tx.execute(_EXPIRED_RUNS, {"cutoff": cutoff, "limit": limit}).scalars())


def expired_sweeps(tx: Transaction, cutoff: float, limit: int, among: Sequence[str] = ()) -> list[str]:
    query = _EXPIRED_SWEEPS.where(sweeps.c.id.in_(among)) if among else _EXPIRED_SWEEPS
    return list(tx.execute(query, {"cutoff": cutoff, "limit": limit}).scalars())


def any_has_job(tx: Transaction, run_ids: Sequence[str]) -> bool:
    query = sa.select(runs.c.id).where(
        runs.c.id.in_(run_ids), runs.c.finished_at.is_not(None), needed.HAS_JOB
    )
    return tx.execute(query.limit(1)).first() is not None


def objects_to_delete(tx: Transaction, after: str, limit: int) -> list[str]:
    query = sa.select(key := deleted_objects.c.key).where(key > after).order_by(key)
    return list(tx.execute(query.limit(limit)).scalars())


def object_keys(tx: Transaction, run_ids: Sequence[str]) -> set[str]:
    query = sa.select(runs.c.payload_key, results.c.key).join_from(runs, results, isouter=True)
    return {key for row in tx.execute(query.where(runs.c.id.in_(run_ids))) for key in row if key}
