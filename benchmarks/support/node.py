"""Starts a server whose only shard is a cluster with a real node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.support.manifests import write_manifests
from tests.support.nexus import NEXUS, Server
from tests.support.processes import free_ports


@contextmanager
def server_on_node(cluster: Any, folder: Path, manifests: Sequence[Any], *flags: object) -> Iterator[Any]:
    (port,) = free_ports(1)
    templates = write_manifests(folder / "templates", *manifests)
    shards = cluster.write_kubeconfig(folder / "shards/node.kubeconfig").parent
    flags += ("--templates", templates, "--shards", shards)
    flags += ("--public-url", f"http://{cluster.node.expose(port)}")
    with Server(folder, *flags, port=port, program=NEXUS) as server:
        yield server
