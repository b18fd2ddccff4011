"""Deletes finished runs if a retention period is set, and the objects of all deleted runs."""

import math
import re
from collections.abc import Iterator
from itertools import islice

import structlog

from nexus.errors import Unavailable
from nexus.runtime.context import Context, Pause
from nexus.store.database import Transaction
from nexus.store.objects import DRAFT_PREFIX, MARK_PREFIX
from nexus.store.queries import recommendations, schedules
from nexus.store.queries.fleet import members
from nexus.store.queries.outputs.files import keys_among
from nexus.store.queries.work import expiry
from nexus.store.transitions import delete, files

log = structlog.get_logger()

BATCH = 200
MAX_FAILURES = 5
BREATH_SECONDS = 0.05  # This pause lets SQLite's other writers in between batches.
REST_SECONDS = 60
SCAN_SECONDS = 24 * 3600  # The object store is listed this often.
FORGET_SECONDS = 24 * 3600  # Members that have gone, their marks, and draft objects are kept this long.
# An object is written before its run is stored, so a young object without a run is no orphan yet.
MIN_ORPHAN_SECONDS = 3600

_RUN_OBJECT = re.compile(r"([0-9a-f-]{36})\.(?:payload|content|result-\w+)")


class Retention:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._objects: Iterator[tuple[str, float]] | None = None
        self._next_scan = 0.0
        self._last_key = ""

    def step(self) -> Pause:
        context = self._context
        has_more = [
            math.isfinite(context.periods.retention) and self._expire_runs(),
            context.write(delete.delete_configurations, BATCH) == BATCH,
            context.write(files.expire_uploads, BATCH) == BATCH,
        ]
        context.write(self._forget)
        # Objects come last, so that an outage of the object store holds up nothing else.
        has_more += [self._delete_objects(), self._delete_orphans()]
        return BREATH_SECONDS if any(has_more) else min(REST_SECONDS, context.periods.retention / 2 + 1)

    def _forget(self, tx: Transaction) -> None:
        members.forget_those_gone_since(tx, tx.now - FORGET_SECONDS)
        recommendations.forget_before(tx, tx.now - self._context.periods.retention)

    def _expire_runs(self) -> bool:
        """Delete expired runs.

        Return True if any went, since the runs that they needed may now be deletable too.
        """
        context, quarantine = self._context, self._context.quarantine
        cutoff = context.database.clock() - context.periods.retention
        if sweep_ids := context.database.read(expiry.expired_sweeps, cutoff, BATCH):
            context.write(delete.delete_expired_sweeps, sweep_ids, cutoff)
        expired = context.database.read(expiry.expired_runs, cutoff, BATCH + quarantine.size("retention"))
        gone = quarantine.handle(
            "retention", expired, str, lambda some: context.write(delete.delete_runs, some)
        )
        if gone:
            log.info("runs_expired", count=len(gone))
        return context.write(schedules.forget_ticks, cutoff, BATCH) == BATCH or bool(gone or sweep_ids)

    def _delete_objects(self) -> bool:
        """Delete the objects of deleted runs.

        The rows went first, so that no run is ever seen without its objects.
        """
        context, deleted = self._context, []
        keys, failures = context.database.read(expiry.objects_to_delete, self._last_key, BATCH), 0
        for key in keys:
            self._last_key = key
            try:
                context.objects.delete(key)
                deleted.append(key)
            except Unavailable:  # The store may refuse only some keys, so the next step goes on after those.
                if (failures := failures + 1) == MAX_FAILURES:
                    break
        if deleted:
            context.write(delete.forget_objects, deleted)
        if len(keys) < BATCH and failures < MAX_FAILURES:
            self._last_key = ""
        return len(keys) == BATCH and bool(deleted)

    def _delete_orphans(self) -> bool:
        """Find the objects that no run refers to, which a crash or an outage left behind."""
        context, now = self._context, self._context.database.clock()
        if now < self._next_scan:
            return False
        # After an error the listing starts afresh.
        listing, self._objects = self._objects or context.objects.list(), None
        page = list(islice(listing, BATCH))
        old = [key for key, written_at in page if written_at < now - FORGET_SECONDS]
        # Without a retention period these objects stay, because they may belong to a later state of a
        # database that was restored.
        cutoff = now - max(context.periods.retention, MIN_ORPHAN_SECONDS)
        run_of = {key: match[1] for key, at in page if at < cutoff and (match := _RUN_OBJECT.fullmatch(key))}
        in_use = context.database.read(expiry.object_keys, list(run_of.values())) if run_of else set()
        in_use |= context.database.read(keys_among, list(run_of)) if run_of else set()
        in_use.update(member.profile.mark or "" for member in context.database.read(members.known))
        for key in (*run_of, *(key for key in old if key.startswith((DRAFT_PREFIX, MARK_PREFIX)))):
            if key not in in_use:
                context.objects.delete(key)
        if len(page) == BATCH:
            self._objects = listing
        else:
            self._next_scan = now + SCAN_SECONDS
        return self._objects is not None
