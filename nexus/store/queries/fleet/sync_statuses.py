"""What each shard has of the items that are to be copied to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from nexus.runs.stages import LIVE
from nexus.store.database import Transaction, in_chunks
from nexus.store.schema import attempts, runs, shards, supplies
from nexus.store.transitions.attempts import is_in
from nexus.sync.rules.statuses import State, Supply

ByShard = dict[str, dict[str, Supply]]

_IN_USE = (
    sa.select(runs.c.configuration_id)
    .distinct()
    .join_from(attempts, runs)
    .where(is_in(LIVE), attempts.c.shard == sa.bindparam("shard"))
)


def record(tx: Transaction, shard: str, changes: Mapping[str, Supply | None]) -> None:
    """None forgets an item."""
    for chunk in in_chunks(list(changes)):
        tx.execute(supplies.delete().where(supplies.c.shard == shard, supplies.c.item.in_(chunk)))
    rows = [
        {"item": item, "state": supply.state, "version": supply.version, "problem": supply.problem}
        for item, supply in changes.items()
        if supply
    ]
    if rows:
        tx.execute(supplies.insert().values(shard=shard, since=tx.now), rows)
    tx.execute(shards.update().where(shards.c.name == shard).values(supplied_at=tx.now))


def of_items(tx: Transaction, items: Sequence[str]) -> ByShard:
    return _by_shard(tx, [supplies.c.item.in_(chunk) for chunk in in_chunks(items)])


def of_all(tx: Transaction) -> ByShard:
    return _by_shard(tx, [sa.true()])


def counts(tx: Transaction) -> dict[tuple[str, str], int]:
    """By shard and state."""
    query = sa.select(supplies.c.shard, supplies.c.state, sa.func.count())
    rows = tx.execute(query.group_by(supplies.c.shard, supplies.c.state))
    return {(shard, state): count for shard, state, count in rows}


def configurations_in_use(tx: Transaction, shard: str) -> list[str]:
    """A live attempt may yet start another pod."""
    return list(tx.execute(_IN_USE, {"shard": shard}).scalars())


def _by_shard(tx: Transaction, conditions: Sequence[sa.ColumnElement[bool]]) -> ByShard:
    found: ByShard = defaultdict(dict)
    for condition in conditions:
        for row in tx.execute(supplies.select().where(condition)):
            found[row.shard][row.item] = Supply(State(row.state), row.version, row.problem, row.since)
    return found
