"""Finds the shards that the settings describe. The folder of kubeconfigs is read afresh each time."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import structlog

from nexus.admission.capacity import ShardTerms
from nexus.errors import SetupError
from nexus.kube.bound import Binding, BoundCluster
from nexus.settings import STANDALONE_SHARD, Settings
from nexus.shards.kubernetes.shard import KubernetesShard
from nexus.shards.local.shard import LocalShard
from nexus.shards.protocol import Shard

log = structlog.get_logger()


@dataclass(frozen=True)
class ShardSource:
    place: str
    version: bytes  # The version changes when the shard has to be opened again.
    # This takes what `connect` returns, if there is a `connect`.
    make: Callable[..., Shard] = field(compare=False)
    connect: Callable[[Binding], BoundCluster] | None = field(default=None, compare=False)
    rebinds: int = 0  # A shard that was bound to another cluster has to be opened again too.

    def open(self, binding: Binding) -> Shard:
        return self.make(self.connect(binding)) if self.connect else self.make()


class Discovery:
    def __init__(self, settings: Settings, installation: str) -> None:
        self._settings = settings
        self._installation = installation
        _, self._clashes = self._read()
        for clash in self._clashes:
            raise SetupError(clash)

    def sources(self) -> dict[str, ShardSource]:
        """Return each shard's source, by the shard's name."""
        sources, clashes = self._read()
        for clash in clashes - self._clashes:
            log.error("kubeconfig_ignored", reason=clash)
        self._clashes = clashes
        return sources

    def _read(self) -> tuple[dict[str, ShardSource], set[str]]:
        settings, sources, clashes = self._settings, {}, set()
        if name := settings.effective_local_shard:
            sources[name] = ShardSource("local processes", b"", partial(self._open_local, name))
        if settings.standalone and STANDALONE_SHARD in sources:
            clashes.add(f"With --standalone, a --local-shard needs another name than '{STANDALONE_SHARD}'.")
        elif settings.standalone:
            sources[STANDALONE_SHARD] = self._cluster_source(STANDALONE_SHARD, settings.kubeconfig)
        for kubeconfig in sorted(settings.shards.glob("[!.]*.kubeconfig") if settings.shards else ()):
            name = kubeconfig.name.partition(".")[0]
            if name in sources:
                clashes.add(
                    f"{kubeconfig} would be a second shard named '{name}': a name ends at the first dot."
                )
                continue
            sources[name] = self._cluster_source(name, kubeconfig)
        return sources, clashes

    def _open_local(self, name: str) -> Shard:
        settings = self._settings
        terms = ShardTerms(
            name, settings.local_slots, is_local=True, takes_every_run=not settings.local_shard
        )
        return LocalShard(
            terms,
            settings.local_folder,
            settings.namespace,
            self._installation,
            settings.log_limit,
        )

    def _cluster_source(self, name: str, kubeconfig: Path | None) -> ShardSource:
        settings, version = self._settings, hashlib.blake2b(bytes(kubeconfig or b""))
        # A shard whose kubeconfig cannot be read shows as unreachable, with the cause.
        with suppress(OSError):
            version.update(kubeconfig.read_bytes() if kubeconfig else b"")
        connect = partial(BoundCluster, kubeconfig, settings.shard_calls_per_second, settings.namespace)
        terms = ShardTerms(name, settings.max_pending)
        return ShardSource(
            f"namespace {settings.namespace}",
            version.digest(),
            lambda cluster: KubernetesShard(terms, cluster, settings.namespace, self._installation),
            connect,
        )
