"""The queues' own namespaces on a shard."""

from collections.abc import Collection

import sqlalchemy as sa

from nexus.store.database import Transaction
from nexus.store.queries.attempts import namespaces_in_use
from nexus.store.queries.fleet.queues import tenants
from nexus.store.schema import namespaces_with_copies as table


def of_shard(tx: Transaction, shard: str) -> set[str]:
    """Return the namespaces of the queues that may use the shard, and those in which it still has Jobs."""
    of_queues = {each.namespace for each in tenants(tx).values() if each.namespace and each.may_use(shard)}
    return of_queues | namespaces_in_use(tx, shard)


def with_copies(tx: Transaction, shard: str) -> set[str]:
    return set(tx.execute(sa.select(table.c.name).where(table.c.shard == shard)).scalars())


def note_copies(tx: Transaction, shard: str, added: Collection[str], emptied: Collection[str]) -> None:
    for name in added:
        tx.execute(tx.upsert(table).values(shard=shard, name=name).on_conflict_do_nothing())
    tx.execute(table.delete().where(table.c.shard == shard, table.c.name.in_(emptied)))
