"""A run's sources: the local files, Secrets and ConfigMaps that it reads besides its frozen configuration.

A result is reused only while all of them have the versions that they had when its run was submitted.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
import structlog

from nexus.admission.capacity import ShardTerms
from nexus.kube.cluster import ClusterError
from nexus.runs.records import Run
from nexus.runtime.context import Context
from nexus.service.submit.local_files import file_versions
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.fleet import sync_statuses
from nexus.store.transitions.edit import withdraw_memos_without
from nexus.sync.rules.digests import digest_object
from nexus.sync.rules.statuses import PENDING, State, SyncStatus
from nexus.templates.configuration import Configuration
from nexus.templates.needs import in_namespace, kind_and_name

log = structlog.get_logger()

Versions = Mapping[str, str | None]  # The keys are names. None is a version that cannot be told.

_ABSENT = "absent"


class Sources(msgspec.Struct, frozen=True):
    files: Versions  # A run on a local shard reads these files.
    objects: Versions  # A run on a cluster reads these Secrets and ConfigMaps.

    @property
    def versions(self) -> Versions:
        return {**self.files, **self.objects}

    @property
    def unknown(self) -> list[str]:
        return [name for name, version in self.versions.items() if version is None]

    @property
    def key(self) -> str:
        """Return the end of a memo's key.

        Files and objects have separate parts, so that a launcher can check its own.
        """
        return _key_part("files", self.files) + _key_part("objects", self.objects)


def current_sources(context: Context, configuration: Configuration) -> Sources:
    """Return the sources as they are now, on the shards where this configuration may run."""
    allowed, removed = configuration.shards, context.database.read(shard_queries.removed)
    shards = [
        shard
        for shard in context.database.read(shard_queries.statuses)
        if shard.terms.takes_every_run or not allowed or shard.terms.name in allowed
        if shard.terms.name not in removed
    ]
    files = file_versions(configuration) if any(shard.terms.is_local for shard in shards) else {}
    clusters = [shard for shard in shards if not shard.terms.is_local]
    if not clusters:
        return Sources(files, {})
    # What is recorded of a shard that is out of reach, or that no worker has, may be out of date.
    objects = _object_versions(
        context, configuration, [each.terms.name for each in clusters if not each.problem]
    )
    return Sources(
        files, {item: seen and _original_version(context, item, seen) for item, seen in objects.items()}
    )


def withdraw_outdated_memos(context: Context, shard: ShardTerms, launching: Sequence[Run]) -> None:
    """Keep a result from being reused if the shard has other sources than its run's submission saw.

    They may have been edited meanwhile, or a local shard on another host may have its own copy of a file.
    """
    by_configuration = defaultdict(list)
    for run in launching:
        by_configuration[run.configuration_id].append(run.id)
    for configuration_id, run_ids in by_configuration.items():
        try:
            part = _key_part_on(context, shard, context.configuration(configuration_id))
        except Exception:  # One bad configuration must not keep the rest of the batch from being launched.
            log.exception("sources_unreadable", run=run_ids[0])
            part = _key_part("unreadable", {})
        if part:
            context.write(withdraw_memos_without, run_ids, part)


def _key_part_on(context: Context, shard: ShardTerms, configuration: Configuration) -> str | None:
    if not configuration.spec.dispatch.memoize_seconds:
        return None
    if shard.is_local:
        return _key_part("files", file_versions(configuration))
    return _key_part("objects", _object_versions(context, configuration, [shard.name]))


def _object_versions(context: Context, configuration: Configuration, shards: Sequence[str]) -> Versions:
    """Return each object's version, which is known only if all of these shards have the same one."""
    if not configuration.originals:
        return {}
    by_shard = context.database.read(sync_statuses.of_items, list(configuration.needs))
    versions = {}
    for item in configuration.originals:
        copy = in_namespace(item, configuration.namespace)
        seen = {_version_of(by_shard[shard].get(copy, PENDING)) for shard in shards}
        versions[item] = seen.pop() if len(seen) == 1 else None
    return versions


def _version_of(sync_status: SyncStatus) -> str | None:
    return {State.CURRENT: sync_status.version, State.ABSENT: _ABSENT}.get(sync_status.state)


def _original_version(context: Context, item: str, recorded: str) -> str | None:
    """Return the original's version.

    The recorded version lags an edit by a moment, so a process that can read the original does.
    """
    if not context.source_cluster:
        return recorded
    try:
        original = context.source_cluster.object_cache.get(item)
    except ClusterError:
        return None
    return digest_object(kind_and_name(item)[0], original).version if original else _ABSENT


def _key_part(kind: str, versions: Versions) -> str:
    digest = hashlib.blake2b(repr(sorted(versions.items())).encode(), digest_size=12)
    return f" {kind}:{digest.hexdigest()}"
