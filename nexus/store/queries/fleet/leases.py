"""Leases, for work that one process does at a time."""

from collections.abc import Collection

import sqlalchemy as sa
from msgspec import Struct

from nexus.store.database import Transaction
from nexus.store.schema import leases

DISPATCHER = "dispatcher"
SHARD_LEASE_PREFIX = "shard "

_IS_HELD = (
    sa.select(leases.c.name)
    .where(leases.c.name == sa.bindparam("lease"), leases.c.epoch == sa.bindparam("at_epoch"))
    .where(leases.c.expires_at > sa.bindparam("now"))
)
_FENCE = _IS_HELD.with_for_update(read=True, key_share=True)  # This holds off a takeover, but not a renewal.


class Lease(Struct, frozen=True):
    name: str
    epoch: int  # The epoch grows each time that the lease is taken.


class LeaseLost(Exception):
    pass


def lease_name(shard: str | None) -> str:
    """Return the name of a shard's lease or, for None, of the dispatcher's."""
    return DISPATCHER if shard is None else SHARD_LEASE_PREFIX + shard


def take(tx: Transaction, name: str, holder: str, seconds: float) -> Lease | None:
    """Take the lease if it is free, has expired, or is this holder's already."""
    # This waits for the last holder's transactions, so that all they did is visible from here on.
    tx.execute(sa.select(leases.c.name).where(leases.c.name == name).with_for_update())
    expires_at = tx.now + seconds
    upsert = (
        tx.upsert(leases)
        .values(name=name, holder=holder, epoch=1, expires_at=expires_at)
        .on_conflict_do_update(
            index_elements=[leases.c.name],
            set_={"holder": holder, "epoch": leases.c.epoch + 1, "expires_at": expires_at},
            where=(leases.c.holder == holder) | (leases.c.expires_at <= tx.now),
        )
    )
    epoch = tx.execute(upsert.returning(leases.c.epoch)).scalar()
    return Lease(name, epoch) if epoch else None


def renew(tx: Transaction, held: Collection[Lease], seconds: float) -> set[Lease]:
    """Return the leases that were renewed.

    A lease that has lapsed is not renewed, even if nobody else has taken it.
    """
    renewal = leases.update().where(_is_among(held), leases.c.expires_at > tx.now)
    renewal = renewal.values(expires_at=tx.now + seconds)
    return {Lease(*row) for row in tx.execute(renewal.returning(leases.c.name, leases.c.epoch))}


def release(tx: Transaction, held: Collection[Lease]) -> None:
    tx.execute(leases.update().where(_is_among(held), leases.c.expires_at > tx.now).values(expires_at=tx.now))


def holders(tx: Transaction) -> dict[str, str]:
    query = sa.select(leases.c.name, leases.c.holder).where(leases.c.expires_at > tx.now)
    return {row.name: row.holder for row in tx.execute(query)}


def require(tx: Transaction, lease: Lease, *, lock: bool = True) -> None:
    """Raise `LeaseLost` unless the lease is held. With the lock, it stays held until the transaction ends."""
    values = {"lease": lease.name, "at_epoch": lease.epoch, "now": tx.now}
    if not tx.execute(_FENCE if lock else _IS_HELD, values).first():
        raise LeaseLost(lease.name)


def _is_among(held: Collection[Lease]) -> sa.ColumnElement[bool]:
    return sa.tuple_(leases.c.name, leases.c.epoch).in_([(lease.name, lease.epoch) for lease in held])
