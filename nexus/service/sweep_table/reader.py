"""Answers requests for sweeps' tables.

The modules that do the work need NumPy, which takes 11 MB. So they are imported at the first request.
"""

import threading
from typing import TYPE_CHECKING

from nexus.runtime.context import Context
from nexus.service.sweep_table.models import Plot, TablePage, Wanted

if TYPE_CHECKING:
    from nexus.service.sweep_table.columns import Tables


class TableReader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._tables: Tables | None = None

    def page(self, wanted: Wanted, sort: str, offset: int, limit: int) -> TablePage:
        from nexus.service.sweep_table.views import page_of_table

        return page_of_table(self._context, self._kept(), wanted, sort, offset, limit)

    def plot(self, wanted: Wanted, x: str, y: str) -> Plot:
        from nexus.service.sweep_table.views import plot_of

        return plot_of(self._context, self._kept(), wanted, x, y)

    def tidy(self) -> None:
        if self._tables:
            self._tables.tidy()

    def _kept(self) -> "Tables":
        from nexus.service.sweep_table.columns import Tables

        with self._lock:
            self._tables = self._tables or Tables(self._context.database)
            return self._tables
