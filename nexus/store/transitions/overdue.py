"""Runs whose template's limit on waiting has come."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from nexus.runs.outcomes import Outcome
from nexus.store.database import Transaction
from nexus.store.schema import runs
from nexus.store.transitions import attempts, endings


def due(tx: Transaction, limit: int) -> list[str]:
    query = sa.select(runs.c.id).where(runs.c.start_by <= tx.now).order_by(runs.c.start_by)
    return list(tx.execute(query.limit(limit)).scalars())


def settle(
    tx: Transaction, run_ids: Sequence[str], outcomes: Mapping[str, Outcome], postponed: Mapping[str, float]
) -> endings.Endings:
    """Of `run_ids`, those with an outcome get it unless they have started meanwhile."""
    # In the order in which a batch of Jobs' states locks them.
    tx.execute(
        sa.select(runs.c.seq)
        .where(runs.c.id.in_(run_ids))
        .order_by(runs.c.seq)
        .with_for_update(key_share=True)
    )
    recorded = attempts.lock(tx, list(outcomes))
    started = {attempt.run_id for attempt, record in recorded.items() if record.started_at}
    unwanted = [attempt for attempt in recorded if attempt.run_id not in started]
    attempts.stop(tx, unwanted)
    ended = endings.finish(tx, {run_id: outcomes[run_id] for run_id in outcomes if run_id not in started})
    ended.shards_to_clean_up.update(recorded[attempt].shard for attempt in unwanted)
    tx.execute(
        runs.update().where(runs.c.id == sa.bindparam("of_run")),
        [{"of_run": run_id, "start_by": postponed.get(run_id)} for run_id in run_ids],
    )
    return ended
