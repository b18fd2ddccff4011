"""The shards that the settings describe."""

from nexus.admission.capacity import ShardTerms
from nexus.errors import SetupError
from nexus.kube.cluster import Cluster
from nexus.settings import Settings
from nexus.shards.kubernetes import KubernetesShard
from nexus.shards.local.shard import LocalShard
from nexus.shards.protocol import Shard

DEFAULT_LOCAL_SHARD = "local"


def open_shards(settings: Settings, installation: str) -> list[Shard]:
    shards: dict[str, Shard] = {}
    # Never a fallback: a missing cluster must not turn into commands run on the server.
    is_laptop = bool(settings.templates and not settings.shards)
    if name := settings.local_shard or (DEFAULT_LOCAL_SHARD if is_laptop else None):
        terms = ShardTerms(
            name, settings.local_slots, is_local=True, takes_every_run=not settings.local_shard
        )
        shards[name] = LocalShard(terms, settings.data / "local", settings.namespace, installation)
    for kubeconfig in sorted(settings.shards.glob("[!.]*.kubeconfig") if settings.shards else ()):
        name = kubeconfig.name.partition(".")[0]
        if name in shards:
            raise SetupError(
                f"{kubeconfig} would be a second shard named '{name}': a name ends at the first dot."
            )
        terms = ShardTerms(name, settings.max_pending)
        shards[name] = KubernetesShard(terms, Cluster(kubeconfig), settings.namespace, installation)
    return list(shards.values())
