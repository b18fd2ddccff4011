"""Holds the current snapshot, and swaps it whole when its source changes."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import structlog

from nexus.catalog.manifests import Entry
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import Unavailable

log = structlog.get_logger()


@dataclass(frozen=True)
class Outage:
    reason: str


# A feed yields all of its entries whenever one changes, until the event is set.
Feed = Callable[[threading.Event], Iterator[list[Entry] | Outage]]


class Catalog:
    def __init__(self, feeds: list[Feed], *, copies_secrets: bool = False) -> None:
        self._copies_secrets = copies_secrets
        self.feeds = feeds
        self.has_answered = threading.Event()
        self.before_swap: list[Callable[[CatalogSnapshot], None]] = []
        self._lock = threading.Lock()
        self._entries: dict[Feed, list[Entry]] = {}
        self._snapshot: CatalogSnapshot | None = None
        self._outage = "their source has not answered yet"

    @property
    def snapshot(self) -> CatalogSnapshot:
        """Return the current snapshot or, during an outage of the source, the last one that was read."""
        if self._snapshot is None:
            raise Unavailable(f"The templates are not loaded: {self._outage}.")
        return self._snapshot

    def follow(self, feed: Feed, stop: threading.Event) -> None:
        for update in feed(stop):
            with self._lock:
                if isinstance(update, Outage):
                    log.warning("catalog_unavailable", reason=update.reason)
                    self._outage = update.reason
                    self.has_answered.set()
                elif self._entries.get(feed) != update:
                    self._entries[feed] = update
                    if len(self._entries) == len(self.feeds):
                        entries = (entry for of_feed in self._entries.values() for entry in of_feed)
                        self._publish(CatalogSnapshot(entries, copies_secrets=self._copies_secrets))

    def _publish(self, snapshot: CatalogSnapshot) -> None:
        reported = set(self._snapshot.problems if self._snapshot else ())
        for problem in snapshot.problems:
            if problem not in reported:
                log.warning(
                    "manifest_broken", source=problem.source, field=problem.field, reason=problem.reason
                )
        for listener in self.before_swap:
            listener(snapshot)
        self._snapshot = snapshot
        # Whoever reads this line may submit at once, and must then get the new templates.
        log.info("catalog_loaded", templates=len(snapshot.templates), workgroups=len(snapshot.workgroups))
        self.has_answered.set()
