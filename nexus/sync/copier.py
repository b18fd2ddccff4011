"""Gives one shard current copies of the templates that may run there, and of all that they name.

The object caches only show where to look. Every write follows a fresh read of both clusters, so a cache that
lags can never have an original deleted or a stranger's object overwritten.
"""

import math
import threading
import time
from collections.abc import Collection
from dataclasses import replace

import structlog

from nexus.kube.cluster import ClusterError, Object
from nexus.kube.object_cache import NOT_YET_LISTED, ObjectCache, View, no_crd
from nexus.runtime.context import Context, Controller, Pause, SyncSource
from nexus.runtime.readiness import needs_of_lanes
from nexus.store.queries import waiting
from nexus.store.queries.fleet import bindings, sync_statuses
from nexus.store.queries.fleet import shards as shard_queries
from nexus.sync.rules.destinations import wanted_on
from nexus.sync.rules.digests import CONTENT, ObjectDigest, copy_of, digest_object
from nexus.sync.rules.statuses import (
    PENDING,
    RESERVED,
    Action,
    State,
    SyncStatus,
    judge,
    judge_unwanted,
    judge_without_original,
)
from nexus.templates.needs import CONFIG_MAP, SECRET, kind_and_name
from nexus.templates.reserved import is_reserved

log = structlog.get_logger()

LOOK_SECONDS = 2  # Polling finds what no watch shows: the needs of runs whose template has changed since.
BREATH_SECONDS = 0.05  # This pause lets a burst of changes make one pass.
PASS_SECONDS = 2  # After this long a pass records what it has done so far, so that runs can start.
RETRY_SECONDS = 10


class Sync:
    def __init__(
        self, context: Context, source_cluster: SyncSource, shard: str, object_cache: ObjectCache
    ) -> None:
        self._context = context
        self._source_cluster = source_cluster
        self._shard = shard
        self._object_cache = object_cache
        self._news = threading.Event()
        self._news.set()
        self._last_seen: object = None
        self._retry_at = math.inf
        self._recorded: dict[str, SyncStatus] = {}
        # Each failure comes with the time to try again.
        self._failures: dict[str, tuple[float, SyncStatus]] = {}
        # A shard's older CRD drops fields, so a copy can be as good as it gets and still differ.
        # These are the digests of an original and of its copy.
        self._as_stored: dict[str, tuple[bytes, bytes]] = {}

    def step(self) -> Pause:
        """Wait for a change in either cluster, and act on it."""
        self._news.wait(LOOK_SECONDS)
        self._news.clear()
        source, target = (
            _cautious(each.view(self._news))
            for each in (self._source_cluster.object_cache, self._object_cache)
        )
        database = self._context.database
        # Two shards that are one cluster have one set of copies. Each would otherwise delete what only the
        # other wants.
        names = {self._shard, *database.read(bindings.aliases_of, self._shard)}
        removed = database.read(shard_queries.removed)
        in_service = names - removed.keys()
        of_runs = self._needs_of_runs(in_service, names)
        seen = (source.revision, target.revision, of_runs, in_service, removed.get(self._shard))
        if seen != self._last_seen or time.monotonic() > self._retry_at:
            self._last_seen = None
            named = of_runs | wanted_on(in_service, source.digests)
            reserved = source.reserved | target.reserved
            wanted = {item for item in named if not is_reserved(item, reserved)}
            self._record(self._mend(source, target, wanted) | dict.fromkeys(named - wanted, RESERVED))
            if self._shard in removed:
                kept = wanted if in_service else set()
                self._context.write(
                    shard_queries.note_removal, self._shard, self._why_not_empty(source, target, kept)
                )
            self._last_seen = seen
        return BREATH_SECONDS

    def _needs_of_runs(self, in_service: Collection[str], names: Collection[str]) -> set[str]:
        """Collect the items that runs need.

        Waiting runs are read first, so that a run which leaves its lane meanwhile is not missed.
        """
        context = self._context
        lanes = [
            lane
            for lane in context.database.read(waiting.lanes)
            if any(not lane.shards or name in lane.shards for name in in_service)
        ]
        needs = list(needs_of_lanes(context, lanes).values())
        for name in names:
            in_use = context.database.read(sync_statuses.configurations_in_use, name)
            needs += (context.configuration(each).needs for each in in_use if context.is_readable(each, ""))
        return {item for each in needs for item in each}

    def _unwanted(self, source: View, target: View, wanted: Collection[str]) -> list[str]:
        return [
            item
            for item, digest in target.digests.items()
            if item not in wanted
            and judge_unwanted(source.digests.get(item), digest, self._source_cluster.alias)
        ]

    def _why_not_empty(self, source: View, target: View, kept: Collection[str]) -> str | None:
        for kind, outage in target.outages.items():
            if outage != no_crd(kind):
                return f"its copies cannot be listed: {outage}"
        if not (left := self._unwanted(source, target, kept)):
            return None
        failures = (sync_status.problem for _, sync_status in self._failures.values())
        cause = next(filter(None, (*source.outages.values(), *failures)), None)
        return f"copies left: {len(left):,}" + (f" ({cause})" if cause else "")

    def _mend(self, source: View, target: View, wanted: set[str]) -> dict[str, SyncStatus]:
        found, chores = {}, []
        for item in wanted:
            judged = self._judge_by_caches(item, source, target)
            if isinstance(judged, Action):
                chores.append(item)
            found[item] = PENDING if isinstance(judged, Action) else judged
        chores.sort(key=lambda item: list(CONTENT).index(kind_and_name(item)[0]))
        if not source.outages:  # During an outage of the source we cannot tell what is unwanted.
            chores += self._unwanted(source, target, wanted)
        self._as_stored = {item: pair for item, pair in self._as_stored.items() if item in wanted}
        done = self._act_on_all(chores, wanted, source)
        return found | {item: sync_status for item, sync_status in done.items() if item in wanted}

    def _judge_by_caches(self, item: str, source: View, target: View) -> SyncStatus | Action:
        kind, _ = kind_and_name(item)
        if NOT_YET_LISTED in (source.outages.get(kind), target.outages.get(kind)):
            return PENDING
        if kind in target.outages:
            return SyncStatus(State.FAILING, None, f"the shard's cannot be read: {target.outages[kind]}")
        found = target.digests.get(item)
        if kind not in source.outages:
            return self._judge(item, source.digests.get(item), found)
        last = None if kind in source.never_listed else self._judge(item, source.digests.get(item), found)
        is_ours = found is not None and found.owner == self._source_cluster.alias
        return judge_without_original(last, is_ours, f"the original cannot be read: {source.outages[kind]}")

    def _judge(
        self, item: str, original: ObjectDigest | None, found: ObjectDigest | None
    ) -> SyncStatus | Action:
        is_settled = original and found and self._as_stored.get(item) == (original.digest, found.digest)
        if original and found and is_settled and not found.has_owner_references:
            return SyncStatus(State.CURRENT, original.version)
        return judge(original, found, self._source_cluster.alias)

    def _act_on_all(self, items: list[str], wanted: Collection[str], source: View) -> dict[str, SyncStatus]:
        done, began = {}, time.monotonic()
        failures = {item: self._failures[item] for item in items if item in self._failures}
        self._retry_at = math.inf
        for item in items:
            version = source.digests[item].version if item in source.digests else None
            retry_at, failure = failures.get(item, (0, PENDING))
            if time.monotonic() > began + PASS_SECONDS:
                self._retry_at = 0
                self._news.set()
            elif time.monotonic() > retry_at or failure.version != version:
                try:
                    done[item] = self._act(item, item in wanted)
                    failures.pop(item, None)
                except ClusterError as error:
                    # A first conflict means that the object has just changed, and the watch is about to say
                    # how.
                    if error.status == 409 and item not in failures:
                        failures[item] = time.monotonic() + 1, SyncStatus(State.PENDING, version)
                    else:
                        failure = SyncStatus(State.FAILING, version, str(error))
                        failures[item] = time.monotonic() + RETRY_SECONDS, failure
        self._failures = failures
        self._retry_at = min([self._retry_at, *(retry_at for retry_at, _ in failures.values())])
        return done | {item: sync_status for item, (_, sync_status) in failures.items()}

    def _act(self, item: str, is_wanted: bool) -> SyncStatus:
        kind, _ = kind_and_name(item)
        # The order matters: if both are one cluster, whatever the first read finds, the second finds too.
        present, original = self._object_cache.get(item), self._source_cluster.object_cache.get(item)
        found, wanted = (digest_object(kind, each) if each else None for each in (present, original))
        alias = self._source_cluster.alias
        action = self._judge(item, wanted, found) if is_wanted else judge_unwanted(wanted, found, alias)
        if action is Action.DELETE and present:
            self._object_cache.delete(item, present)
            log.info("copy_deleted", shard=self._shard, item=item)
        elif isinstance(action, Action) and original and wanted:
            self._as_stored[item] = (
                wanted.digest,
                digest_object(kind, self._write(item, original, present)).digest,
            )
            log.info("copy_written", shard=self._shard, item=item)
            return SyncStatus(State.CURRENT, wanted.version)
        return action if isinstance(action, SyncStatus) else SyncStatus(State.ABSENT)

    def _write(self, item: str, original: Object, present: Object | None) -> Object:
        (kind, _), alias = kind_and_name(item), self._source_cluster.alias
        if present and (present.get("immutable") or present.get("type") != original.get("type")):
            # Kubernetes changes neither an immutable object nor a type, so the copy is made anew.
            self._object_cache.delete(item, present)
        elif present:
            return self._object_cache.replace(item, copy_of(kind, original, alias, replaces=present))
        return self._object_cache.create(copy_of(kind, original, alias))

    def _record(self, current: dict[str, SyncStatus]) -> None:
        changes = {
            item: current.get(item)
            for item in current.keys() | self._recorded.keys()
            if current.get(item) != self._recorded.get(item)
        }
        if not changes:
            return
        self._context.write(sync_statuses.record, self._shard, changes)
        self._recorded = current
        problems = {each.problem: item for item, each in changes.items() if each and each.problem}
        for problem, item in problems.items():
            log.warning("not_synced", shard=self._shard, item=item, reason=problem)
        self._context.notifier.notify(Controller.SCHEDULE)
        self._context.notifier.notify(Controller.STATUS)


def _cautious(view: View) -> View:
    """Treat Secrets as unknown until the ConfigMaps are listed.

    ConfigMaps say which Secrets are Nexus's own.
    """
    if CONFIG_MAP not in view.never_listed:
        return view
    outages = {SECRET: view.outages[CONFIG_MAP], **view.outages}
    return replace(view, outages=outages, never_listed=view.never_listed | {SECRET})
