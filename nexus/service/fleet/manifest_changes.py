"""Records each change to a template, a workgroup or a queue as this server's catalog sees it."""

import threading
from collections import deque
from contextlib import suppress

from nexus.catalog.cache import Catalog
from nexus.catalog.snapshot import Snapshot
from nexus.errors import Unavailable
from nexus.runtime.context import Context, Pause
from nexus.store.queries.fleet.changes import Key, Seen, record_manifests
from nexus.templates.models import QUEUE_KIND, TEMPLATE_KIND, WORKGROUP_KIND

MAX_UNRECORDED = 1000

_KINDS = {TEMPLATE_KIND: "template", WORKGROUP_KIND: "workgroup", QUEUE_KIND: "queue"}


class ManifestRecorder:
    def __init__(self, context: Context, catalog: Catalog) -> None:
        """The recorder must be made before the catalog is followed."""
        self._context = context
        self._lock = threading.Lock()
        self._unrecorded: deque[Snapshot] = deque(maxlen=MAX_UNRECORDED)
        self._recorded: dict[Key, Seen] = {}
        self._has_seen_all = False
        catalog.before_swap.append(self._adopt)

    def record(self) -> Pause:
        """Call this periodically, in case the database was down when the catalog changed."""
        with self._lock:
            while self._unrecorded:
                self._record(self._unrecorded[0])
                self._unrecorded.popleft()
        return None

    def _adopt(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._unrecorded.append(snapshot)
        with suppress(Unavailable):
            self.record()

    def _record(self, snapshot: Snapshot) -> None:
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
        # A file that cannot be read may hold any of the manifests that seem to be gone.
        is_whole = all(entry.kind in _KINDS and entry.name for entry in snapshot.entries)
        current = current if is_whole else self._recorded | current
        news = {key: seen for key, seen in current.items() if seen != self._recorded.get(key)}
        news |= {
            key: Seen(None, None, seen.version) for key, seen in self._recorded.items() if key not in current
        }
        is_all = is_whole and not self._has_seen_all
        if news or is_all:
            self._context.database.write(record_manifests, current | news if is_all else news, is_all=is_all)
        self._recorded, self._has_seen_all = current, self._has_seen_all or is_whole
