"""Reading a run's progress reports."""

import sqlalchemy as sa

from nexus.runs.reports import ProgressReport, stride_for
from nexus.store.database import Transaction
from nexus.store.schema import reports

_REPORTS = sa.select(*reports.c["number", "attempt", "at", "document"]).order_by(reports.c.number)


def after(tx: Transaction, run_id: str, number: int, limit: int) -> list[ProgressReport]:
    query = _REPORTS.where(reports.c.run_id == run_id, reports.c.number > number)
    return [ProgressReport(*row) for row in tx.execute(query.limit(limit))]


def sample(tx: Transaction, run_id: str, most: int) -> list[ProgressReport]:
    """Return evenly spaced reports, and the latest."""
    of_run = reports.c.run_id == run_id
    last = tx.execute(sa.select(sa.func.max(reports.c.number)).where(of_run)).scalar() or 0
    stride = max(stride_for(last), 1 << (last // most).bit_length())
    is_chosen = ((reports.c.number - 1) % stride == 0) | (reports.c.number == last)
    return [ProgressReport(*row) for row in tx.execute(_REPORTS.where(of_run, is_chosen))]
