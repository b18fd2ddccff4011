"""Gives one namespace of a shard current copies of the items that are wanted there.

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
from nexus.runtime.context import SyncSource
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
from nexus.templates.jobs.reserved import is_reserved
from nexus.templates.needs import CONFIG_MAP, SECRET, kind_and_name

log = structlog.get_logger()

PASS_SECONDS = 2  # After this long a pass records what it has done so far, so that runs can start.
RETRY_SECONDS = 10


class Copier:
    def __init__(
        self, source_cluster: SyncSource, shard: str, object_cache: ObjectCache, news: threading.Event
    ) -> None:
        self._source_cluster = source_cluster
        self._shard = shard
        self._object_cache = object_cache
        self._news = news
        self._retry_at = math.inf
        # Each failure comes with the time to try again.
        self._failures: dict[str, tuple[float, SyncStatus]] = {}
        # A shard's older CRD drops fields, so a copy can be as good as it gets and still differ.
        # These are the digests of an original and of its copy.
        self._as_stored: dict[str, tuple[bytes, bytes]] = {}

    @property
    def is_due(self) -> bool:
        """Return whether a copy that failed, or was put off, is to be tried now."""
        return time.monotonic() > self._retry_at

    def view(self) -> View:
        return cautious(self._object_cache.view(self._news))

    def bring_up_to_date(self, source: View, target: View, named: set[str]) -> dict[str, SyncStatus]:
        reserved = source.reserved | target.reserved
        wanted = {item for item in named if not is_reserved(item, reserved)}
        return self._mend(source, target, wanted) | dict.fromkeys(named - wanted, RESERVED)

    def _unwanted(self, source: View, target: View, wanted: Collection[str]) -> list[str]:
        return [
            item
            for item, digest in target.digests.items()
            if item not in wanted
            and judge_unwanted(source.digests.get(item), digest, self._source_cluster.alias)
        ]

    def why_not_empty(self, source: View, target: View, kept: Collection[str]) -> str | None:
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
            log.info("copy_deleted", shard=self._shard, namespace=self._object_cache.namespace, item=item)
        elif isinstance(action, Action) and original and wanted:
            self._as_stored[item] = (
                wanted.digest,
                digest_object(kind, self._write(item, original, present)).digest,
            )
            log.info("copy_written", shard=self._shard, namespace=self._object_cache.namespace, item=item)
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


def cautious(view: View) -> View:
    """Treat Secrets as unknown until the ConfigMaps are listed.

    ConfigMaps say which Secrets are Nexus's own.
    """
    if CONFIG_MAP not in view.never_listed:
        return view
    outages = {SECRET: view.outages[CONFIG_MAP], **view.outages}
    return replace(view, outages=outages, never_listed=view.never_listed | {SECRET})
