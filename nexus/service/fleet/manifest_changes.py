"""Records each change to a manifest as this server's catalog sees it, and puts schedules in force."""

import threading
import time
from collections import deque
from contextlib import suppress

from nexus.catalog.cache import Catalog
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import Unavailable
from nexus.runtime.context import Context, Pause
from nexus.service.schedules.managing import KIND, apply_manifests
from nexus.store.database import Transaction
from nexus.store.queries.fleet.changes import Key, Seen, manifest_keys, record_manifests
from nexus.templates.models import QUEUE_KIND, SCHEDULE_KIND, TEMPLATE_KIND, WORKGROUP_KIND

MAX_UNRECORDED = 1000
BATCH = 200
PAUSE_SECONDS = 0.05  # This pause lets SQLite's other writers in between batches.

_KINDS = {TEMPLATE_KIND: "template", WORKGROUP_KIND: "workgroup", QUEUE_KIND: "queue", SCHEDULE_KIND: KIND}


class ManifestRecorder:
    def __init__(self, context: Context, catalog: Catalog) -> None:
        """The recorder must be made before the catalog is followed."""
        self._context = context
        self._lock = threading.Lock()
        self._unrecorded: deque[CatalogSnapshot] = deque(maxlen=MAX_UNRECORDED)
        self._recorded: dict[Key, Seen] = {}
        self._seen_whole: set[str] = set()  # The kinds of which it has once seen every manifest.
        catalog.before_swap.append(self._adopt)

    def record(self) -> Pause:
        """Call this periodically, in case the database was down when the catalog changed."""
        with self._lock:
            while self._unrecorded:
                self._record(self._unrecorded[0])
                self._unrecorded.popleft()
        return None

    def _adopt(self, snapshot: CatalogSnapshot) -> None:
        with self._lock:
            self._unrecorded.append(snapshot)
        with suppress(Unavailable):
            self.record()

    def _record(self, snapshot: CatalogSnapshot) -> None:
        """Only what this server has seen change is compared, since another may have seen a later state."""
        current = {}
        for entry in snapshot.entries:
            if entry.kind in _KINDS and entry.name:
                problems = snapshot.problems_of(entry.kind, entry.name)
                current[_KINDS[entry.kind], entry.name] = Seen(
                    entry.spec.as_manifest() if entry.spec else {},
                    entry.author,
                    entry.version,
                    tuple(f"{each.field}: {each.reason}" for each in problems),
                )
        # A file that cannot be read may hold any manifest that seems to be gone, and a list that we may
        # not read may hold any of its kind.
        unknown = {
            kind
            for entry in snapshot.entries
            if not (entry.kind in _KINDS and entry.name)
            for kind in ([_KINDS[entry.kind]] if entry.kind in _KINDS else _KINDS.values())
        }
        whole = set(_KINDS.values()) - unknown
        current = {key: seen for key, seen in self._recorded.items() if key[0] in unknown} | current
        news = {key: seen for key, seen in current.items() if seen != self._recorded.get(key)}
        news |= {
            key: Seen(None, None, seen.version) for key, seen in self._recorded.items() if key not in current
        }
        if newly_whole := whole - self._seen_whole:
            stored = self._context.database.read(manifest_keys, newly_whole)
            news = dict.fromkeys(stored, Seen(None)) | current | news
        ordered = sorted(news.items())
        for start in range(0, len(ordered), BATCH):
            if start:
                time.sleep(PAUSE_SECONDS)
            self._context.database.write(_store, dict(ordered[start : start + BATCH]))
        self._recorded, self._seen_whole = current, self._seen_whole | whole


def _store(tx: Transaction, seen: dict[Key, Seen]) -> None:
    changed = record_manifests(tx, seen)
    apply_manifests(tx, {name: spec for (kind, name), spec in changed.items() if kind == KIND})
