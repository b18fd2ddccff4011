"""`nexus serve` runs the API and, unless there is a Redis, the whole pipeline."""

import asyncio
import gc
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import structlog
import uvicorn

from nexus.access.rates import RateLimit
from nexus.api.app import create_app
from nexus.api.auth.authentication import Authenticator
from nexus.api.auth.login import Login
from nexus.api.auth.oidc import Provider
from nexus.api.auth.own_addresses import OwnAddresses
from nexus.api.bodies import Bodies
from nexus.api.gate import Gate
from nexus.api.services import Services
from nexus.api.slots import Slots
from nexus.catalog.cache import Catalog
from nexus.catalog.feeds import cluster_feeds, folder_feeds
from nexus.errors import SetupError
from nexus.kube.cluster import Cluster, ClusterError
from nexus.loopback import is_loopback
from nexus.maintenance.schedules import Ticker
from nexus.runtime.context import Context
from nexus.runtime.snapshots import SnapshotReader
from nexus.server.assembly import Process, listen, listening_url
from nexus.server.connections import Connection, drop_stalled, max_connections
from nexus.service.attempts.exchange import Exchanges
from nexus.service.fleet.manifest_changes import ManifestRecorder
from nexus.service.reading.explain import Explainer
from nexus.service.reading.feed import Feed
from nexus.service.reading.waiters import Waiters
from nexus.service.schedules.owners import AccessRules, Owners
from nexus.service.submit.buffer import Buffer
from nexus.service.submit.intake import Intake
from nexus.service.submit.queue_publisher import QueuePublisher
from nexus.service.sweep_table.reader import TableReader
from nexus.settings import Settings
from nexus.shards.discovery import Discovery
from nexus.store.queries.fleet import tokens
from nexus.store.queries.fleet.members import Role
from nexus.workers.control_loop import ControlLoop
from nexus.workers.embedded import EmbeddedHost
from nexus.workers.lease_manager import LeaseManager

log = structlog.get_logger()

CATALOG_SECONDS = 5
# This is enough for a folder's feed to stop. A cluster's watch is blocked in a read, and holds nothing.
FEED_STOP_SECONDS = 0.5
TIDY_SECONDS = 60
BLOCKING_CALLS = 40
TICKS_PER_SECOND = 10  # This is Uvicorn's rate.
UVICORN_OPTIONS: dict[str, Any] = {
    "lifespan": "off",
    "ws": "none",
    "log_config": None,
    "access_log": False,  # Addresses carry signatures and tokens.
    "proxy_headers": False,
    "server_header": False,
    # This is longer than clients keep an idle connection, so that they never reuse one that we have closed.
    "timeout_keep_alive": 120,
    "timeout_graceful_shutdown": 10,
}


def serve(settings: Settings, on_ready: Callable[[Context, str], None] = lambda context, url: None) -> None:
    """Serve until SIGTERM or SIGINT."""
    catalog = _open_catalog(settings)
    with Process(settings, Role.API if settings.redis_url else Role.EMBEDDED) as process:
        process.open()
        listener = process.enter_context(listen(settings.host, settings.port, "--port"))
        port = listener.getsockname()[1]
        url = listening_url(settings.host, port)
        public_url = settings.public_url or url
        waiters = Waiters(process.database)
        start = _start_beside_workers if settings.redis_url else _start_pipeline
        context = start(settings, process, waiters, public_url)
        queues = QueuePublisher(context, catalog)
        _follow_catalog(catalog, queues, ManifestRecorder(context, catalog), process)
        buffer = process.enter_context(closing(Buffer(context, settings.max_buffered_runs)))
        bodies = Bodies(settings.max_body_size, context.memory, settings.max_file_size)
        Connection.limit = max_connections()
        rules = AccessRules(
            settings.demands_tokens, tuple(settings.oidc_roles.values()), settings.schedule_sign_in_days
        )
        intake, owners = Intake(context, catalog, queues, buffer), Owners(context, rules)
        provider = Provider(settings, owners.confirm) if settings.oidc_issuer else None
        login = (
            Login(settings, provider, context.credentials) if provider and settings.oidc_client_id else None
        )
        tables = TableReader(context)
        process.callback(ControlLoop("tables", tables.tidy, lambda: TIDY_SECONDS).start().stop)
        services = Services(
            context,
            catalog,
            intake,
            Explainer(context, SnapshotReader(context)),
            bodies,
            waiters,
            Exchanges(context, catalog, queues),
            Feed(process.database),
            process.health,
            Slots(Connection.limit),
            owners,
            tables,
            RateLimit(settings.rate_limit, settings.rate_burst) if settings.rate_limit else None,
            urlsplit(public_url).path.rstrip("/"),
            login,
        )
        app = create_app(
            services, _guard(settings, context, Authenticator(context, provider, login), public_url, port)
        )
        process.show_health()
        catalog.has_answered.wait(CATALOG_SECONDS)
        process.run(ControlLoop("schedules", Ticker(context, intake, owners).step))
        log.info(
            "listening", url=url, public_url=public_url, data=str(settings.data), auth=settings.demands_tokens
        )
        on_ready(context, url)
        _run_http(app, listener, services)
        process.raise_fatal_error()


def _guard(
    settings: Settings, context: Context, authenticator: Authenticator, public_url: str, port: int
) -> Authenticator | OwnAddresses:
    if not settings.demands_tokens:
        return OwnAddresses(public_url, port, is_loopback(settings.host))
    if not (settings.oidc_issuer or context.database.read(tokens.issued)):
        log.warning("nobody_has_a_token", fix="run `nexus token create NAME --role operator`")
    return authenticator


def _start_pipeline(settings: Settings, process: Process, waiters: Waiters, public_url: str) -> Context:
    discovery = Discovery(settings, process.installation)
    if not discovery.sources():
        fix = f"put NAME.kubeconfig files in {settings.shards or 'a --shards folder'}"
        log.warning("no_shards", effect="runs will wait", fix=fix)
    if settings.has_clusters and not settings.public_url:
        log.warning("pods_may_not_reach_the_server", public_url=public_url, fix="set --public-url")
    host = EmbeddedHost(waiters.wake)
    context = process.context(host, lambda: public_url)
    host.lease_manager = LeaseManager(context, process.join(context, public_url), discovery.sources, host)
    process.run_lease_manager(host.lease_manager)
    return context


def _start_beside_workers(settings: Settings, process: Process, waiters: Waiters, public_url: str) -> Context:
    from nexus.workers.celery.notifier import RedisNotifier

    assert settings.redis_url
    if settings.has_clusters or settings.local_shard:
        log.info("shards_left_to_workers", reason="with --redis-url only `nexus worker` launches runs")
    notifier = RedisNotifier(settings.redis_url, process.database, process.installation)
    process.enter_context(closing(notifier)).listen(waiters.wake)
    context = process.context(notifier, lambda: public_url)
    process.keep_beating(process.join(context, public_url).renew)
    return context


def _follow_catalog(
    catalog: Catalog, queues: QueuePublisher, recorder: ManifestRecorder, process: Process
) -> None:
    stop = threading.Event()
    loops = [ControlLoop("catalog", partial(catalog.follow, feed, stop)).start() for feed in catalog.feeds]
    loops.append(ControlLoop("queues", queues.publish).start())
    loops.append(ControlLoop("changes", recorder.record).start())

    @process.callback
    def stop_following() -> None:
        deadline = time.monotonic() + FEED_STOP_SECONDS
        for loop in loops:
            loop.stop()
        stop.set()
        for loop in loops:
            loop.join(deadline)


def _open_catalog(settings: Settings) -> Catalog:
    if settings.templates:
        return Catalog(folder_feeds(settings.templates), copies_secrets=settings.may_sync)
    cluster = Cluster(settings.kubeconfig)
    try:
        cluster.connect()
    except ClusterError as error:
        raise SetupError(
            f"Give --templates DIR, or --kubeconfig FILE for a cluster that holds them: {error}"
        ) from None
    return Catalog(cluster_feeds(cluster, settings.namespace), copies_secrets=settings.may_sync)


def _run_http(app: Gate, listener: socket.socket, services: Services) -> None:
    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            # The default executor is sized for work on the CPU, and a few slow uploads would fill it.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(BLOCKING_CALLS, "request"))
            await super().startup(sockets)

        async def on_tick(self, counter: int) -> bool:
            if counter % TICKS_PER_SECOND == 0:
                drop_stalled(self.server_state.connections, services.context.memory.capacity // 4)
            return await super().on_tick(counter)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            services.waiters.close()
            services.feed.close()
            await super().shutdown(sockets)

    server = Server(uvicorn.Config(app, http=Connection, **UVICORN_OPTIONS))
    # Uvicorn raises its signal again once it has stopped, which would skip our own shutdown.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    # The slowest requests are slow because a garbage collection walks all that was imported.
    gc.freeze()
    server.run([listener])
