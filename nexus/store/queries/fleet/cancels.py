"""A cheap way to notice that a run has been cancelled, through any server, since an earlier moment."""

import sqlalchemy as sa

from nexus.runs.stages import Stage
from nexus.store.database import Transaction
from nexus.store.schema import history

# On PostgreSQL a history line can be committed after lines with higher ids, so the count starts earlier.
OVERLAP_LINES = 1000

_LAST_ID = sa.select(sa.func.coalesce(sa.func.max(history.c.id), 0))
_COUNT = sa.select(sa.func.count()).where(
    history.c.id > sa.bindparam("cursor"), history.c.stage == Stage.CANCELLED
)


def cursor(tx: Transaction) -> int:
    """A recent position in the history, to pass to `count_since`."""
    last_id: int = tx.execute(_LAST_ID).scalar_one()
    return last_id - OVERLAP_LINES


def count_since(tx: Transaction, cursor: int) -> int:
    """Count the history lines of cancelled runs after the cursor. Every cancel adds at least one."""
    count: int = tx.execute(_COUNT, {"cursor": cursor}).scalar_one()
    return count
