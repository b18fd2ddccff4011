"""Puts the single-process product together, and runs it."""

import asyncio
import fcntl
import gc
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import structlog
import uvicorn

from nexus.api.app import create_app
from nexus.api.bodies import Bodies
from nexus.api.gate import Gate, OwnAddresses
from nexus.api.services import Services
from nexus.api.waiters import Waiters
from nexus.catalog.cache import Catalog
from nexus.catalog.feeds import cluster_feeds, folder_feeds
from nexus.credentials import Credentials, SigningKeys
from nexus.errors import SetupError
from nexus.kube.cluster import Cluster, ClusterError
from nexus.pipeline.buffer import Buffer
from nexus.pipeline.context import Context
from nexus.pipeline.intake import Intake
from nexus.settings import Settings, is_loopback
from nexus.shards.discovery import open_shards
from nexus.store import migrate
from nexus.store.database import Database
from nexus.store.objects import open_object_store
from nexus.workers.embedded import EmbeddedHost, ThreadSignals

log = structlog.get_logger()

CATALOG_SECONDS = 5
BLOCKING_CALLS = 40
UVICORN_OPTIONS: dict[str, Any] = {
    "lifespan": "off",
    "ws": "none",
    "log_config": None,
    "access_log": False,  # Addresses carry signatures and tokens.
    "proxy_headers": False,
    "server_header": False,
    # Longer than clients keep an idle connection, so that they are never first to find it closed.
    "timeout_keep_alive": 120,
    "timeout_graceful_shutdown": 10,
}


def serve(settings: Settings) -> None:
    """Until SIGTERM or SIGINT."""
    if not is_loopback(settings.host) and not settings.no_auth:
        raise SetupError(
            f"Nexus has no authentication, so anyone who reaches {settings.host} could run algorithms. "
            "Keep to a loopback --host, or pass --no-auth if something else guards the port."
        )
    catalog = _open_catalog(settings)
    with ExitStack() as stack:
        stack.enter_context(_own_data_folder(settings.data))
        listener = stack.enter_context(_listen(settings.host, settings.port))
        port = listener.getsockname()[1]
        url = _listening_url(settings.host, port)
        public_url = settings.public_url or url
        if settings.shards and not settings.public_url:
            log.warning("pods_may_not_reach_the_server", public_url=url, fix="set --public-url")
        services = _start_services(settings, catalog, public_url, stack)
        app = create_app(services, OwnAddresses(public_url, port) if is_loopback(settings.host) else None)
        catalog.has_answered.wait(CATALOG_SECONDS)
        log.info("listening", url=url, public_url=public_url, data=str(settings.data))
        _run_http(app, listener, services.waiters)


def _start_services(settings: Settings, catalog: Catalog, public_url: str, stack: ExitStack) -> Services:
    database = stack.enter_context(closing(Database(settings.effective_database_url)))
    migrate.upgrade(database)
    waiters = Waiters(database)
    signals = ThreadSignals(on_finished=waiters.runs_finished)
    context = Context(
        database=database,
        objects=open_object_store(settings.object_store_url, settings.data / "objects"),
        credentials=Credentials(
            SigningKeys.from_file(settings.signing_keys or settings.data / "signing-keys"), public_url
        ),
        signals=signals,
        installation=database.read(migrate.installation_id),
        # We hold the folder's lock, so an earlier holder of this name is dead and its leases are ours.
        holder=f"{socket.gethostname()}:{settings.data.resolve()}",
        keep_jobs_seconds=settings.keep_jobs_seconds,
    )
    shards = open_shards(settings, context.installation)
    if not shards:
        fix = f"put NAME.kubeconfig files in {settings.shards or 'a --shards folder'}"
        log.warning("no_shards", effect="runs will wait", fix=fix)
    host = EmbeddedHost(context, signals, catalog, shards)
    stack.callback(host.stop)
    host.start()
    buffer = stack.enter_context(closing(Buffer(context, settings.max_buffered_runs)))
    bodies = Bodies(settings.max_body_size, settings.max_bytes_in_flight)
    return Services(context, catalog, Intake(context, catalog, buffer), bodies, waiters)


def _open_catalog(settings: Settings) -> Catalog:
    if settings.templates:
        return Catalog(folder_feeds(settings.templates))
    cluster = Cluster(settings.kubeconfig)
    try:
        cluster.connect()
    except ClusterError as error:
        raise SetupError(
            f"Give --templates DIR, or --kubeconfig FILE for a cluster that holds them: {error}"
        ) from None
    return Catalog(cluster_feeds(cluster, settings.namespace))


@contextmanager
def _own_data_folder(folder: Path) -> Iterator[None]:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"Another server is using {folder}. Stop it, or give this one its own --data."
            ) from None
        yield


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise SetupError(f"Cannot listen on --host {host} --port {port}: {error.strerror}") from None


def _listening_url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _run_http(app: Gate, listener: socket.socket, waiters: Waiters) -> None:
    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            # The default is sized for work on the CPU, and a few slow uploads would fill it.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(BLOCKING_CALLS, "request"))
            await super().startup(sockets)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            waiters.close()
            await super().shutdown(sockets)

    server = Server(uvicorn.Config(app, **UVICORN_OPTIONS))
    # Uvicorn raises its signal again once it has stopped, which would skip our own shutdown.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    # Collections that walk all that was imported are what makes the slowest requests slow.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    server.run([listener])
