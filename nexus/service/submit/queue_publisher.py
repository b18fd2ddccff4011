"""Copies the catalog's queues to the database, where the dispatcher, which has no catalog, reads them.

The stored copy of a queue is also the last good one. It stays in force while the queue's manifest is broken,
even after a restart.
"""

import threading
from contextlib import suppress

from nexus.admission.queues import limits_of
from nexus.catalog.cache import Catalog
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import Unavailable
from nexus.placement.amounts import Amounts
from nexus.runtime.context import Context, Controller, Pause
from nexus.store.queries.fleet import queues
from nexus.templates.models import DEFAULT_QUEUE
from nexus.templates.tenancy import Tenant


class QueuePublisher:
    def __init__(self, context: Context, catalog: Catalog) -> None:
        """The publisher must be made before the catalog is followed."""
        # This has the limits of each queue that takes runs.
        self.limits: dict[str, Amounts] = {DEFAULT_QUEUE: {}}
        # This has retired queues too, so that a team's templates stay its own when its queue goes.
        self.tenants: dict[str, Tenant] = {DEFAULT_QUEUE: Tenant()}
        self._context = context
        self._lock = threading.Lock()
        self._unpublished: CatalogSnapshot | None = None
        catalog.before_swap.append(self._adopt)

    def publish(self) -> Pause:
        """Store any unpublished queues.

        Call this periodically, in case the database was down when the catalog changed.
        """
        database = self._context.database
        with self._lock:
            if snapshot := self._unpublished:
                limits = database.write(
                    queues.publish, snapshot.queues, snapshot.broken_queues, self._tenants_of(snapshot)
                )
                # The tenants come first, since each queue that has limits is looked up among them.
                self.tenants = database.read(queues.tenants)
                self.limits = limits
                self._unpublished = None
                self._context.notifier.notify(Controller.SCHEDULE)
        return None

    def _adopt(self, snapshot: CatalogSnapshot) -> None:
        with self._lock:
            self._unpublished = snapshot
            self.tenants = self.tenants | self._tenants_of(snapshot)
            self.limits = self.limits | {name: limits_of(spec) for name, spec in snapshot.queues.items()}
        with suppress(Unavailable):
            self.publish()

    def _tenants_of(self, snapshot: CatalogSnapshot) -> dict[str, Tenant]:
        namespace = self._context.namespace
        return {name: snapshot.tenant_of(spec, namespace) for name, spec in snapshot.queues.items()}
