"""Makes many shards of one real API server. Each is a namespace, which a proxy shows to Nexus as `nexus`."""

import asyncio
import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal

from tests.support.cluster.control_plane import NAMESPACE


@contextmanager
def stand_in_shards(plane: Any, folder: Path, count: int) -> Iterator[list[Path]]:
    """Yield the kubeconfigs of the stand-in shards. Nexus reaches them without TLS."""
    # Each name is as long as the name that it replaces, so that no Content-Length changes.
    names = [f"s{number:0{len(NAMESPACE) - 1}}" for number in range(count)]
    plane.apply(*({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": each}} for each in names))
    tls, paths = ssl.create_default_context(cafile=plane.authority), []
    with start_blocking_portal() as loop:
        for name in names:
            relay = loop.call(asyncio.start_server, partial(_proxy, plane.port, tls, name), "127.0.0.1", 0)
            port = relay.sockets[0].getsockname()[1]
            paths.append(path := plane.write_kubeconfig(folder / f"{name}.kubeconfig"))
            document = json.loads(path.read_text())
            document["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{port}"}
            path.write_text(json.dumps(document))
        yield paths


async def _proxy(
    port: int, tls: ssl.SSLContext, name: str, asked: asyncio.StreamReader, answer: asyncio.StreamWriter
) -> None:
    answered, ask = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
    ours, its = (f"/namespaces/{each}/".encode() for each in (NAMESPACE, name))

    async def pass_on(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while chunk := await source.read(1 << 16):
                sink.write(chunk.replace(ours, its) if sink is ask else chunk)
                await sink.drain()
        sink.close()

    await asyncio.gather(pass_on(asked, ask), pass_on(answered, answer))
