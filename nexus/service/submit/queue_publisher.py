"""Copies the catalog's queues to the database, where the dispatcher, which has no catalog, reads them.

The stored copy of a queue is also the last good one. It stays in force while the queue's manifest is broken,
even after a restart.
"""

import threading
from contextlib import suppress

from nexus.admission.queues import limits_of
from nexus.catalog.cache import Catalog
from nexus.catalog.snapshot import Snapshot
from nexus.errors import Unavailable
from nexus.placement.amounts import Amounts
from nexus.runtime.context import Context, Controller, Pause
from nexus.store.queries.fleet import queues
from nexus.templates.models import DEFAULT_QUEUE


class QueuePublisher:
    def __init__(self, context: Context, catalog: Catalog) -> None:
        """The publisher must be made before the catalog is followed."""
        # This has the limits of each queue that takes runs.
        self.limits: dict[str, Amounts] = {DEFAULT_QUEUE: {}}
        self._context = context
        self._lock = threading.Lock()
        self._unpublished: Snapshot | None = None
        catalog.before_swap = self._adopt

    def publish(self) -> Pause:
        """Store any unpublished queues.

        Call this periodically, in case the database was down when the catalog changed.
        """
        with self._lock:
            if snapshot := self._unpublished:
                self.limits = self._context.database.write(
                    queues.publish, snapshot.queues, snapshot.broken_queues
                )
                self._unpublished = None
                self._context.notifier.notify(Controller.SCHEDULE)
        return None

    def _adopt(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._unpublished = snapshot
            self.limits = self.limits | {name: limits_of(spec) for name, spec in snapshot.queues.items()}
        with suppress(Unavailable):
            self.publish()
