"""The webhooks that are still to be sent.

A row is written with its run's end, and deleted when it is delivered or given up.
"""

from collections.abc import Mapping

import sqlalchemy as sa
from msgspec import Struct

from nexus.access.webhooks import parse_address
from nexus.runs.events import EventKind
from nexus.store.bulk import insert_new
from nexus.store.database import Transaction
from nexus.store.queries import history
from nexus.store.schema import deliveries

_NEXT_DUE = sa.select(deliveries.c.origin, sa.func.min(deliveries.c.due_at)).group_by(deliveries.c.origin)


class Delivery(Struct, frozen=True):
    run_id: str
    origin: str
    tries: int  # The count includes this try.


class Receipt(Struct, frozen=True):
    delivery: Delivery
    retry_in: float | None
    message: str | None


def add(tx: Transaction, webhook_by_run: Mapping[str, str]) -> None:
    rows = [(run_id, parse_address(webhook).origin, 0, tx.now) for run_id, webhook in webhook_by_run.items()]
    insert_new(tx, deliveries, ("run_id", "origin", "tries", "due_at"), rows)


def next_due(tx: Transaction) -> dict[str, float]:
    """Return when the next webhook is due, for each origin."""
    return {row[0]: row[1] for row in tx.execute(_NEXT_DUE)}


def claim(tx: Transaction, room_by_origin: Mapping[str, int], seconds: float) -> list[Delivery]:
    """Claim the webhooks that are due.

    If no receipt follows, as after a crash, they are due again in `seconds`.
    """
    claimed = []
    for origin, room in room_by_origin.items():
        due = sa.select(deliveries.c.run_id).where(
            deliveries.c.origin == origin, deliveries.c.due_at <= tx.now
        )
        run_ids = tx.execute(due.order_by(deliveries.c.due_at).limit(room)).scalars().all()
        take = deliveries.update().where(deliveries.c.run_id.in_(run_ids))
        take = take.values(tries=deliveries.c.tries + 1, due_at=tx.now + seconds)
        claimed += [
            Delivery(*row) for row in tx.execute(take.returning(*deliveries.c["run_id", "origin", "tries"]))
        ]
    return claimed


def settle(tx: Transaction, receipts: list[Receipt]) -> None:
    for receipt in receipts:
        is_it = deliveries.c.run_id == receipt.delivery.run_id
        if receipt.retry_in is None:
            tx.execute(deliveries.delete().where(is_it))
        else:
            tx.execute(deliveries.update().where(is_it).values(due_at=tx.now + receipt.retry_in))
    history.append_each(
        tx, EventKind.WEBHOOK, {each.delivery.run_id: each.message for each in receipts if each.message}
    )
