"""Each shard's nodes: written by the worker that has the shard, and read by whoever places or explains."""

import secrets
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from nexus.placement import Node
from nexus.store.database import Transaction
from nexus.store.schema import nodes, shards

_decode = msgspec.json.Decoder(Node).decode
_ADVANCE = (
    shards.update()
    .where(shards.c.name == sa.bindparam("shard"))
    .values(node_cache_revision=shards.c.node_cache_revision + 1)
    .returning(shards.c.node_cache_revision)
)
_CHANGED = (
    sa.select(nodes.c.document)
    .where(nodes.c.shard == sa.bindparam("shard"), nodes.c.revision > sa.bindparam("since"))
    .order_by(nodes.c.name)
)


def replace(tx: Transaction, shard: str, all_nodes: Sequence[Node], list_error: str | None = None) -> None:
    tx.execute(nodes.delete().where(nodes.c.shard == shard))
    node_cache_id = None if list_error else secrets.token_hex(8)
    tx.execute(
        shards.update()
        .where(shards.c.name == shard)
        .values(node_cache_id=node_cache_id, list_error=list_error)
    )
    update(tx, shard, all_nodes)


def update(tx: Transaction, shard: str, changed: Sequence[Node]) -> None:
    revision = tx.execute(_ADVANCE, {"shard": shard}).scalar_one()
    if changed:
        insert = tx.upsert(nodes).values(shard=shard, revision=revision)
        newer = {"revision": revision, "document": insert.excluded.document}
        tx.execute(
            insert.on_conflict_do_update(index_elements=[nodes.c.shard, nodes.c.name], set_=newer),
            [{"name": node.name, "document": msgspec.json.encode(node).decode()} for node in changed],
        )


def changed_since(tx: Transaction, shard: str, revision: int) -> list[Node]:
    return list(map(_decode, tx.execute(_CHANGED, {"shard": shard, "since": revision}).scalars()))
