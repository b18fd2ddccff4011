"""Waiting runs that may be given more memory."""

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.stages import Stage
from nexus.store.database import Transaction
from nexus.store.schema import runs


class Unplaced(Struct, frozen=True):
    seq: int
    id: str
    configuration_id: str
    lane: str


def unplaced(
    tx: Transaction, after_seq: int, limit: int, algorithm: str
) -> tuple[list[Unplaced], int | None]:
    """Read the next `limit` waiting runs. Return those of this algorithm, and the `seq` to go on from."""
    lane = sa.func.coalesce(runs.c.lane, runs.c.gated_lane)
    query = sa.select(runs.c.algorithm, runs.c.seq, runs.c.id, runs.c.configuration_id, lane)
    query = query.where(runs.c.stage == Stage.BUFFERED, runs.c.seq > after_seq).order_by(runs.c.seq)
    rows = tx.execute(query.limit(limit)).all()
    found = [Unplaced(*row[1:]) for row in rows if row.algorithm == algorithm and row[-1]]
    return found, rows[-1].seq if len(rows) == limit else None
