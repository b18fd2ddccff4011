"""Writes on each template and workgroup whether it can run, and which shards have it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import structlog

from nexus.catalog.manifests import Entry, read_manifest
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import InvalidRequest
from nexus.kube.cluster import ClusterError, Object
from nexus.kube.object_cache import View
from nexus.runtime.context import AT_ONCE, Context, Pause, SyncSource
from nexus.store.queries.fleet import leases, queues, sync_statuses
from nexus.store.queries.fleet import shards as shard_queries
from nexus.sync.rules.conditions import ShardCopies, Subject, status_of
from nexus.sync.rules.destinations import needs_on
from nexus.sync.rules.digests import RESOURCE_KINDS, ObjectDigest
from nexus.templates.models import TEMPLATE_KIND
from nexus.templates.needs import kind_and_name
from nexus.templates.tenancy import Tenant

log = structlog.get_logger()

# A change that lasts less than this, such as a shard that moves to another worker, turns no condition false.
DOUBT_SECONDS = 3
WRITING_SECONDS = 2
RETRY_SECONDS = 10


class StatusWriter:
    def __init__(self, context: Context, source_cluster: SyncSource) -> None:
        self._context = context
        self._object_cache = source_cluster.object_cache
        self._last_seen: object = None
        self._entries: dict[str, Entry] = {}  # The keys are versions.
        self._doubted_since: dict[str, float] = {}
        self._last_failure: str | None = None

    def step(self) -> Pause:
        database, source = self._context.database, self._object_cache.view()
        if source.outages.keys() & RESOURCE_KINDS:
            return None
        removed = database.read(shard_queries.removed)
        shards = [shard for shard in database.read(shard_queries.statuses) if shard.terms.name not in removed]
        tenants = database.read(queues.tenants)
        seen = (
            source.revision,
            tenants,
            [(each.terms.name, each.problem, each.refusal, each.synced_at) for each in shards],
        )
        if seen == self._last_seen and not self._doubted_since:
            return None
        if self._context.lease:
            database.read(leases.require, self._context.lease)
        by_shard = database.read(sync_statuses.of_all)
        copies = [
            ShardCopies(
                shard.terms.name,
                shard.problem,
                by_shard[shard.terms.name] if shard.synced_at else None,
                shard.terms.is_local,
                shard.refusal,
            )
            for shard in shards
        ]
        began, failure = time.monotonic(), None
        doubts: dict[str, float] = {}
        for subject in self._subjects(source, [shard.name for shard in copies], tenants):
            digest = subject.digest
            if time.monotonic() > began + WRITING_SECONDS:
                self._doubted_since |= doubts
                return AT_ONCE
            status = status_of(subject, copies, source.digests)
            since = self._doubted_since.get(digest.item, began)
            if _turns_false(digest, status) and began < since + DOUBT_SECONDS:
                doubts[digest.item] = since
                continue
            try:
                self._write(digest, status)
            except ClusterError as error:
                failure = failure if error.status == 404 else str(error)
                if error.status not in (404, 422):  # The remaining writes would fail in the same way.
                    break
        if failure and failure != self._last_failure:
            log.warning("status_not_written", reason=failure)
        self._last_failure, self._doubted_since, self._last_seen = (
            failure,
            doubts,
            None if failure else seen,
        )
        return RETRY_SECONDS if failure else None

    def _subjects(self, source: View, names: Sequence[str], tenants: Mapping[str, Tenant]) -> list[Subject]:
        resources = [(digest, digest.resource) for digest in source.digests.values() if digest.resource]
        self._entries = {
            digest.version: self._entries.get(digest.version) or read_manifest(resource, "", "ignore")
            for digest, resource in resources
        }
        snapshot, subjects = CatalogSnapshot(self._entries.values()), []
        for digest, _ in resources:
            kind, name = kind_and_name(digest.item)
            fault = "; ".join(map(str, self._entries[digest.version].problems)) or None
            shards: tuple[str, ...] = ()
            try:
                if not fault:
                    is_template = kind == TEMPLATE_KIND
                    shards = (
                        snapshot.configuration(name, None) if is_template else snapshot.workgroups[name]
                    ).shards
            except InvalidRequest as refusal:
                fault = str(refusal)
            needs = {shard: needs_on(shard, digest, source.digests, tenants) for shard in names}
            subjects.append(Subject(digest, needs, shards, fault))
        return subjects

    def _write(self, digest: ObjectDigest, status: Object) -> None:
        resource, before = digest.resource or {}, _conditions_of(digest)
        now = datetime.fromtimestamp(self._context.database.clock(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        for condition in status["conditions"]:
            earlier = before.get(condition["type"], {})
            is_same = earlier.get("status") == condition["status"]
            condition["lastTransitionTime"] = earlier.get("lastTransitionTime", now) if is_same else now
            condition["observedGeneration"] = resource["metadata"]["generation"]
        if all((resource.get("status") or {}).get(field) == value for field, value in status.items()):
            return
        self._object_cache.set_status(digest.item, status)
        synced = status["conditions"][-1]
        if synced["reason"] not in ("Syncing", before.get("Synced", {}).get("reason")):
            with suppress(ClusterError):  # A lost event does no harm, because the condition says the same.
                self._object_cache.add_event(_event(resource, synced, now))


def _conditions_of(digest: ObjectDigest) -> dict[str, Object]:
    status = (digest.resource or {}).get("status") or {}
    return {condition.get("type"): condition for condition in status.get("conditions") or ()}


def _turns_false(digest: ObjectDigest, status: Object) -> bool:
    """Return whether a condition turns from true to false although the resource itself has not changed."""
    before, generation = _conditions_of(digest), (digest.resource or {})["metadata"]["generation"]
    return any(
        condition["status"] == "False"
        and (earlier := before.get(condition["type"], {})).get("status") == "True"
        and earlier.get("observedGeneration") == generation
        for condition in status["conditions"]
    )


def _event(resource: Object, condition: Object, now: str) -> Object:
    metadata = resource["metadata"]
    return {
        "metadata": {"generateName": f"{metadata['name'][:200].rstrip('.-')}."},
        "involvedObject": {field: resource[field] for field in ("apiVersion", "kind")}
        | {field: metadata[field] for field in ("namespace", "name", "uid")},
        "type": "Normal" if condition["status"] == "True" else "Warning",
        "reason": condition["reason"],
        "message": condition["message"],
        "source": {"component": "nexus"},
        "firstTimestamp": now,
        "lastTimestamp": now,
    }
