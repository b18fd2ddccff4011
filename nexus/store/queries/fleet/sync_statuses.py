"""What each shard has of the items that are to be copied to it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from nexus.runs.stages import LIVE
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries.attempts import is_in
from nexus.store.schema import attempts, runs, shards, sync_statuses
from nexus.sync.rules.statuses import State, SyncStatus

ByShard = dict[str, dict[str, SyncStatus]]

_IN_USE = (
    sa.select(runs.c.configuration_id)
    .distinct()
    .join_from(attempts, runs)
    .where(is_in(LIVE), attempts.c.shard == sa.bindparam("shard"))
)


def record(tx: Transaction, shard: str, changes: Mapping[str, SyncStatus | None]) -> None:
    """Store the changed statuses. A status of None forgets the item."""
    for chunk in in_chunks(list(changes)):
        tx.execute(
            sync_statuses.delete().where(sync_statuses.c.shard == shard, sync_statuses.c.item.in_(chunk))
        )
    rows = [
        {
            "item": item,
            "state": sync_status.state,
            "version": sync_status.version,
            "problem": sync_status.problem,
        }
        for item, sync_status in changes.items()
        if sync_status
    ]
    if rows:
        tx.execute(sync_statuses.insert().values(shard=shard, since=tx.now), rows)
    is_synced = shards.c.synced_at.is_not(None)
    tx.execute(shards.update().where(shards.c.name == shard, is_synced).values(synced_at=tx.now))


def of_items(tx: Transaction, items: Sequence[str]) -> ByShard:
    return _by_shard(tx, [sync_statuses.c.item.in_(chunk) for chunk in in_chunks(items)])


def of_all(tx: Transaction) -> ByShard:
    return _by_shard(tx, [sa.true()])


def counts(tx: Transaction) -> dict[tuple[str, str], int]:
    """Count the items by shard and state."""
    query = sa.select(sync_statuses.c.shard, sync_statuses.c.state, sa.func.count())
    rows = tx.execute(query.group_by(sync_statuses.c.shard, sync_statuses.c.state))
    return {(shard, state): count for shard, state, count in rows}


def configurations_in_use(tx: Transaction, shard: str) -> list[str]:
    """Return the configurations of the shard's live attempts, which may yet start another pod."""
    return list(tx.execute(_IN_USE, {"shard": shard}).scalars())


def _by_shard(tx: Transaction, conditions: Sequence[sa.ColumnElement[bool]]) -> ByShard:
    found: ByShard = defaultdict(dict)
    for condition in conditions:
        for row in tx.execute(sync_statuses.select().where(condition)):
            found[row.shard][row.item] = SyncStatus(State(row.state), row.version, row.problem, row.since)
    return found
