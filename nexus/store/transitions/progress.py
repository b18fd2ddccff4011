"""Progress: add to the reports of a run that is going on."""

import msgspec
import sqlalchemy as sa

from nexus.runs.records import AttemptId
from nexus.runs.reports import ALWAYS_KEPT, Values, merged, news_key, stride_for
from nexus.store.bulk import insert_all
from nexus.store.database import Transaction
from nexus.store.queries import attempts
from nexus.store.schema import reports, runs, storable

_COLUMNS = ("run_id", "number", "attempt", "at", "document", "request_key")


def add_reports(tx: Transaction, attempt: AttemptId, batch: list[Values], request_key: str) -> bool:
    """Return False if the attempt or its run has ended. A repeat of the last request changes nothing."""
    recorded = attempts.lock(tx, [run_id := attempt.run_id]).get(attempt)
    if not (recorded and recorded.is_at_work):
        return False
    of_run, is_run = reports.c.run_id == run_id, runs.c.id == run_id
    latest = (
        sa.select(reports.c.number, reports.c.request_key).where(of_run).order_by(reports.c.number.desc())
    )
    count, last_key = tx.execute(latest.limit(1)).first() or (0, None)
    if last_key == request_key:
        return True
    rows = [
        (run_id, number, attempt.number, tx.now, storable(msgspec.json.encode(values).decode()), request_key)
        for number, values in enumerate(batch, start=count + 1)
    ]
    insert_all(tx, reports, _COLUMNS, rows)
    earlier = msgspec.json.decode(tx.execute(sa.select(runs.c.reported).where(is_run)).scalar() or "{}")
    tx.execute(
        runs.update().where(is_run).values(reported=msgspec.json.encode(merged(earlier, batch)).decode())
    )
    if (stride := stride_for(total := count + len(batch))) > 1:
        since = count - ALWAYS_KEPT if stride == stride_for(count) else 0
        is_old = reports.c.number.between(since, total - ALWAYS_KEPT)
        tx.execute(reports.delete().where(of_run, is_old, (reports.c.number - 1) % stride != 0))
    tx.effects.to_wake.add(news_key(run_id))
    return True
