"""Deleting runs: on request, or when they have been kept for long enough."""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.runs.stages import AttemptState
from nexus.store.bulk import insert_new
from nexus.store.database import Transaction, unindexed
from nexus.store.queries import needed
from nexus.store.queries.sweeps import finished_among, recount_rows
from nexus.store.schema import (
    attempts,
    configurations,
    deleted_objects,
    dependencies,
    history,
    log_pieces,
    results,
    runs,
    sweeps,
)
from nexus.store.transitions.submissions import USE_PRECISION_SECONDS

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


def expired_sweeps(tx: Transaction, cutoff: float, limit: int) -> list[str]:
    return list(tx.execute(_EXPIRED_SWEEPS, {"cutoff": cutoff, "limit": limit}).scalars())


def delete_expired_sweeps(tx: Transaction, sweep_ids: Sequence[str], cutoff: float) -> None:
    """A sweep goes in one step, so that nobody sees or resumes it with some of its rows missing."""
    # A row that is being added holds a shared lock on its sweep, and is visible once we have ours.
    tx.execute(sa.select(sweeps.c.id).where(sweeps.c.id.in_(sweep_ids)).with_for_update())
    still = _EXPIRED_SWEEPS.where(sweeps.c.id.in_(sweep_ids))
    expired = tx.execute(still, {"cutoff": cutoff, "limit": len(sweep_ids)}).scalars().all()
    tx.execute(sweeps.delete().where(sweeps.c.id.in_(expired)))


def delete_runs(tx: Transaction, run_ids: Sequence[str]) -> dict[str, str]:
    """Return, for each that has to stay, the reason."""
    # Whoever makes another run need one of these locks it too, so no such run can be missed.
    query = sa.select(*runs.c["seq", "id", "payload_key", "sweep_id", "retry_of"]).where(
        runs.c.id.in_(run_ids)
    )
    locked = tx.execute(query.order_by(runs.c.seq).with_for_update()).all()
    staying = needed.obstacles(tx, [row.id for row in locked])
    going = [row for row in locked if row.id not in staying]
    sweep_ids = {row.sweep_id for row in going if row.sweep_id}
    finished_sweeps = finished_among(tx, sweep_ids)
    seqs = [row.seq for row in going]
    keys = [row.payload_key for row in going]
    keys += tx.execute(results.delete().where(results.c.run_seq.in_(seqs)).returning(results.c.key)).scalars()
    insert_new(tx, deleted_objects, ("key",), [(key,) for key in keys if key])
    for table in (history, log_pieces, attempts):
        tx.execute(table.delete().where(table.c.run_seq.in_(seqs)))
    tx.execute(dependencies.delete().where(dependencies.c.run_id.in_([row.id for row in going])))
    gone = runs.delete().where(runs.c.seq.in_(seqs)).returning(runs.c.id, runs.c.retried_by)
    successors = {row.id: row.retried_by for row in tx.execute(gone)}
    for row in going:
        if row.retry_of and row.retry_of not in successors:
            _pass_on_retry(tx, row.retry_of, successors)
    recount_rows(tx, finished_sweeps)
    is_empty = ~sa.exists().where(_IS_ROW)
    tx.execute(sweeps.delete().where(sweeps.c.id.in_(sweep_ids), is_empty))
    return staying


def hasten_job_removal(tx: Transaction, run_ids: Sequence[str]) -> set[str]:
    """End the time for which these runs' ended Jobs are kept for inspection. Return their shards."""
    of_runs = attempts.c.run_seq.in_(sa.select(runs.c.seq).where(runs.c.id.in_(run_ids)))
    hasten = attempts.update().where(of_runs, unindexed(attempts.c.state) == AttemptState.ENDED)
    return set(
        tx.execute(hasten.values(kept_until=tx.now, due_at=tx.now).returning(attempts.c.shard)).scalars()
    )


def any_has_job(tx: Transaction, run_ids: Sequence[str]) -> bool:
    query = sa.select(runs.c.id).where(
        runs.c.id.in_(run_ids), runs.c.finished_at.is_not(None), needed.HAS_JOB
    )
    return tx.execute(query.limit(1)).first() is not None


def objects_to_delete(tx: Transaction, after: str, limit: int) -> list[str]:
    query = sa.select(key := deleted_objects.c.key).where(key > after).order_by(key)
    return list(tx.execute(query.limit(limit)).scalars())


def forget_objects(tx: Transaction, keys: Sequence[str]) -> None:
    tx.execute(deleted_objects.delete().where(deleted_objects.c.key.in_(keys)))


def delete_configurations(tx: Transaction, limit: int) -> int:
    """Those last used before the oldest stored run arrived. An index to say more would slow every accept."""
    oldest = tx.execute(sa.select(runs.c.received_at).order_by(runs.c.seq).limit(1)).scalar()
    is_unused = configurations.c.used_at < (oldest or tx.now) - 6 * USE_PRECISION_SECONDS
    batch = sa.select(configurations.c.id).where(is_unused).limit(limit)
    return tx.execute(configurations.delete().where(configurations.c.id.in_(batch), is_unused)).rowcount


def object_keys(tx: Transaction, run_ids: Sequence[str]) -> set[str]:
    query = sa.select(runs.c.payload_key, results.c.key).join_from(runs, results, isouter=True)
    return {key for row in tx.execute(query.where(runs.c.id.in_(run_ids))) for key in row if key}


def _pass_on_retry(tx: Transaction, earlier: str, deleted: dict[str, str | None]) -> None:
    """A run whose retry was deleted is followed by the next retry, or is the latest again."""
    is_it = runs.c.id == earlier
    successor = tx.execute(sa.select(runs.c.retried_by).where(is_it)).scalar()
    while successor in deleted:
        successor = deleted[successor]
    tx.execute(runs.update().where(is_it).values(retried_by=successor))
