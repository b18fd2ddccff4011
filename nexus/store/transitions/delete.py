"""Delete: remove finished runs from the database, on request or when their retention has passed."""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.store.bulk import insert_new
from nexus.store.database import Transaction
from nexus.store.queries.relations import needed
from nexus.store.queries.sweeps import forget_sizes
from nexus.store.queries.work.expiry import expired_sweeps
from nexus.store.schema import (
    attempts,
    configurations,
    deleted_objects,
    dependencies,
    history,
    log_pieces,
    reports,
    results,
    runs,
    sweeps,
)
from nexus.store.transitions import files
from nexus.store.transitions.accept import USE_PRECISION_SECONDS
from nexus.store.transitions.attempts.meter import meter_all


def delete_expired_sweeps(tx: Transaction, sweep_ids: Sequence[str], cutoff: float) -> None:
    """A sweep goes in one step, so that nobody sees or resumes it with some of its rows missing."""
    # A row that is being added holds a shared lock on its sweep, and is visible once we have ours.
    tx.execute(sa.select(sweeps.c.id).where(sweeps.c.id.in_(sweep_ids)).with_for_update())
    expired = expired_sweeps(tx, cutoff, len(sweep_ids), among=sweep_ids)
    tx.execute(sweeps.delete().where(sweeps.c.id.in_(expired)))


def delete_runs(tx: Transaction, run_ids: Sequence[str]) -> dict[str, str]:
    """Delete those of the runs that nothing needs, and return the reason why each other one stays."""
    # Whoever makes another run need one of these locks it too, so no such run can be missed.
    query = sa.select(*runs.c["seq", "id", "payload_key", "sweep_id", "retry_of"]).where(
        runs.c.id.in_(run_ids)
    )
    locked = tx.execute(query.order_by(runs.c.seq).with_for_update()).all()
    staying = needed.obstacles(tx, [row.id for row in locked])
    going = [row for row in locked if row.id not in staying]
    sweep_ids = {row.sweep_id for row in going if row.sweep_id}
    forget_sizes(tx, sweep_ids)
    seqs = [row.seq for row in going]
    meter_all(tx, seqs)
    keys = [row.payload_key for row in going]
    keys += tx.execute(results.delete().where(results.c.run_seq.in_(seqs)).returning(results.c.key)).scalars()
    insert_new(tx, deleted_objects, ("key",), [(key,) for key in keys if key])
    for table in (history, log_pieces, attempts):
        tx.execute(table.delete().where(table.c.run_seq.in_(seqs)))
    for table in (dependencies, reports):
        tx.execute(table.delete().where(table.c.run_id.in_([row.id for row in going])))
    files.detach(tx, [row.id for row in going])
    gone = runs.delete().where(runs.c.seq.in_(seqs)).returning(runs.c.id, runs.c.retried_by)
    successors = {row.id: row.retried_by for row in tx.execute(gone)}
    for row in going:
        if row.retry_of and row.retry_of not in successors:
            _pass_on_retry(tx, row.retry_of, successors)
    is_empty = ~sa.exists().where(runs.c.sweep_id == sweeps.c.id)
    tx.execute(sweeps.delete().where(sweeps.c.id.in_(sweep_ids), is_empty))
    return staying


def forget_objects(tx: Transaction, keys: Sequence[str]) -> None:
    tx.execute(deleted_objects.delete().where(deleted_objects.c.key.in_(keys)))


def delete_configurations(tx: Transaction, limit: int) -> int:
    """Delete configurations that were last used before the oldest stored run arrived.

    Finding every unused one would need an index on the runs, which would slow every accept.
    """
    oldest = tx.execute(sa.select(runs.c.received_at).order_by(runs.c.seq).limit(1)).scalar()
    is_unused = configurations.c.used_at < (oldest or tx.now) - 6 * USE_PRECISION_SECONDS
    batch = sa.select(configurations.c.id).where(is_unused).limit(limit)
    return tx.execute(configurations.delete().where(configurations.c.id.in_(batch), is_unused)).rowcount


def _pass_on_retry(tx: Transaction, earlier: str, deleted: dict[str, str | None]) -> None:
    """A run whose retry was deleted is followed by the next retry, or is the latest again."""
    is_it = runs.c.id == earlier
    successor = tx.execute(sa.select(runs.c.retried_by).where(is_it)).scalar()
    while successor in deleted:
        successor = deleted[successor]
    tx.execute(runs.update().where(is_it).values(retried_by=successor))
