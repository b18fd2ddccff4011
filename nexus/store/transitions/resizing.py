"""Giving a stored run another configuration, which has more memory."""

from collections.abc import Sequence

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.stages import Stage
from nexus.store.database import Transaction
from nexus.store.queries import history
from nexus.store.schema import runs
from nexus.store.transitions.submissions import keep_configurations
from nexus.templates.configuration import Configuration


class Unplaced(Struct, frozen=True):
    seq: int
    id: str
    configuration_id: str
    lane: str


class Change(Struct, frozen=True):
    configuration: Configuration
    lane: str
    message: str


def unplaced(
    tx: Transaction, after_seq: int, limit: int, algorithm: str
) -> tuple[list[Unplaced], int | None]:
    """The algorithm's among the next `limit` runs that have not started, and where to go on from."""
    lane = sa.func.coalesce(runs.c.lane, runs.c.gated_lane)
    query = sa.select(runs.c.algorithm, runs.c.seq, runs.c.id, runs.c.configuration_id, lane)
    query = query.where(runs.c.stage == Stage.BUFFERED, runs.c.seq > after_seq).order_by(runs.c.seq)
    rows = tx.execute(query.limit(limit)).all()
    found = [Unplaced(*row[1:]) for row in rows if row.algorithm == algorithm and row[-1]]
    return found, rows[-1].seq if len(rows) == limit else None


def change_unplaced(tx: Transaction, changes: Sequence[tuple[Unplaced, Change]]) -> None:
    """One that has been given a shard meanwhile keeps its size."""
    keep_configurations(tx, [change.configuration for _, change in changes])
    messages = {}
    for run, change in changes:
        lanes = {name: sa.case((runs.c[name].is_not(None), change.lane)) for name in ("lane", "gated_lane")}
        waits = sa.func.coalesce(runs.c.lane, runs.c.gated_lane) == run.lane
        update = runs.update().where(runs.c.seq == run.seq, waits)
        if tx.execute(update.values(**lanes, configuration_id=change.configuration.id)).rowcount:
            messages[run.id] = change.message
    history.append_each(tx, messages)
