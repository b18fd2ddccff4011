"""Keeps a database to one embedded server.

A second would take the first one's local processes for vanished, and reject its signatures.
"""

import time

import structlog

from nexus.errors import SetupError
from nexus.store import leases
from nexus.store.database import Database

log = structlog.get_logger()

LEASE_NAME = "embedded server"
LEASE_SECONDS = 15
RENEW_SECONDS = 3


class Tenancy:
    def __init__(self, database: Database, holder: str) -> None:
        self._database = database
        self._holder = holder

    def begin(self) -> None:
        """A server that has died is waited out. One that lives shows it by renewing its lease."""
        first_seen = None
        while not self.renew():
            other = self._database.read(leases.current, LEASE_NAME)
            if first_seen is None:
                first_seen = other
                log.info("waiting_for_another_servers_lease", holder=other.holder, seconds=LEASE_SECONDS)
            elif other.epoch != first_seen.epoch:
                raise SetupError(
                    f"Another server ({other.holder}) is using {self._database.description}. "
                    "Stop it, or give this one a database of its own."
                )
            time.sleep(0.25)

    def renew(self) -> bool:
        return self._database.write(leases.acquire, LEASE_NAME, self._holder, LEASE_SECONDS) is not None

    def end(self) -> None:
        self._database.write(leases.release_all, self._holder)
