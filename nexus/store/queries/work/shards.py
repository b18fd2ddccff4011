"""Which shards have work waiting. One query serves all of a process's shards, so idle ones cost nothing."""

from collections.abc import Sequence

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.stages import NOT_STARTED
from nexus.store.database import Transaction
from nexus.store.queries.attempts import is_in
from nexus.store.queries.work import launches, removals
from nexus.store.schema import attempts, shards


def _has(*conditions: sa.ColumnElement[bool] | sa.TextClause) -> sa.Exists:
    return sa.exists().where(attempts.c.shard == shards.c.name, *conditions)


_DUE_WORK = sa.select(
    shards.c.name,
    _has(launches.IS_DUE),
    _has(removals.IS_DUE) | _has(removals.IS_UNMARKED),
    _has(sa.text("needs_log"), ~is_in(NOT_STARTED)),  # The text repeats the condition of the index.
).where(shards.c.name.in_(sa.bindparam("names", expanding=True)))


class DueWork(Struct, frozen=True):
    shard: str
    has_launches: bool
    has_clean_up: bool
    has_logs: bool


def due_work(tx: Transaction, names: Sequence[str]) -> list[DueWork]:
    return [DueWork(*row) for row in tx.execute(_DUE_WORK, {"names": names, "now": tx.now})]
