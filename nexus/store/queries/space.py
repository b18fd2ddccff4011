"""How much space the stored runs take."""

from typing import NamedTuple

import sqlalchemy as sa

from nexus.store.database import Transaction
from nexus.store.schema import contents, results, runs

_SQLITE = sa.text("SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()")
_POSTGRESQL = sa.select(sa.func.pg_database_size(sa.func.current_database()))
_OBJECTS = (
    sa.select(sa.func.sum(runs.c.payload_size)).where(runs.c.payload_key.is_not(None)),
    sa.select(sa.func.sum(results.c.size)).where(results.c.key.is_not(None)),
    sa.select(sa.func.sum(contents.c.size)),
)


class Space(NamedTuple):
    """The space that the stored runs take, in bytes."""

    database: int
    objects: int


def used(tx: Transaction) -> Space:
    database = tx.execute(_POSTGRESQL if tx.is_postgresql else _SQLITE).scalar_one()
    return Space(database, sum(int(tx.execute(query).scalar() or 0) for query in _OBJECTS))
