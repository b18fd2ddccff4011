"""Leases, for duties that one process holds at a time."""

from msgspec import Struct

from nexus.store.database import Transaction
from nexus.store.schema import leases


class Lease(Struct, frozen=True):
    name: str
    holder: str
    epoch: int
    expires_at: float


def acquire(tx: Transaction, name: str, holder: str, seconds: float) -> Lease | None:
    """Take a lease that is free, expired or already ours. Its epoch grows each time."""
    expires_at = tx.now + seconds
    take = (
        tx.upsert(leases)
        .values(name=name, holder=holder, epoch=1, expires_at=expires_at)
        .on_conflict_do_update(
            index_elements=[leases.c.name],
            set_={"holder": holder, "epoch": leases.c.epoch + 1, "expires_at": expires_at},
            where=(leases.c.holder == holder) | (leases.c.expires_at <= tx.now),
        )
    )
    epoch = tx.execute(take.returning(leases.c.epoch)).scalar()
    return Lease(name, holder, epoch, expires_at) if epoch else None


def current(tx: Transaction, name: str) -> Lease:
    return Lease(*tx.execute(leases.select().where(leases.c.name == name)).one())


def release_all(tx: Transaction, holder: str) -> None:
    tx.execute(leases.update().where(leases.c.holder == holder).values(expires_at=0))


def is_still_held(tx: Transaction, lease: Lease) -> bool:
    """The fence. The row stays locked, so nobody takes the lease over before this transaction ends."""
    held = leases.select().where(leases.c.name == lease.name, leases.c.epoch == lease.epoch)
    return tx.execute(held.with_for_update()).first() is not None
