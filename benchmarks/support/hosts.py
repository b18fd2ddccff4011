"""Starts the installations to measure: embedded on SQLite or on PostgreSQL with Celery, empty or loaded."""

import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from benchmarks.support.databases import folder_on_disk
from benchmarks.support.dispatcher import Dispatcher, configuration
from benchmarks.support.measuring import cpu_seconds, peak_rss_megabytes
from nexus.store import migrate
from nexus.store.database import Database, Transaction
from tests.support.manifests import queue, write_manifests
from tests.support.nexus import NEXUS, Server, Worker
from tests.support.processes import eventually
from tests.support.servers import postgresql, redis

HOSTS = ("embedded", "celery")
BACKLOG = "backlog"
POLL_SECONDS = 0.25
LOG_FILES = 30  # With 34 or more, the default `max_wal_size` would start a checkpoint.
DISPATCHERS = (
    "SELECT count(*) FROM leases JOIN members ON holder = members.name WHERE leases.name = 'dispatcher'"
)


@dataclass
class Installation:
    servers: Sequence[Any]
    workers: Sequence[Any]
    token: str
    database: Database
    backing: Sequence[int]  # These are the process ids of PostgreSQL and Redis.

    @property
    def server(self) -> Any:
        return self.servers[0]

    @property
    def pids(self) -> list[int]:
        return [each.process.pid for each in (*self.servers, *self.workers)]

    def cpu_seconds(self) -> float:
        return cpu_seconds(*self.pids) + cpu_seconds(*self.backing, with_children=True)

    def peak_megabytes(self) -> list[float]:
        return list(map(peak_rss_megabytes, self.pids))

    def forget_waiting_runs(self, after_seq: int) -> None:
        waiting = f"FROM runs WHERE seq > {after_seq} AND lane IS NOT NULL"
        for statement in (
            f"DELETE FROM history WHERE run_seq IN (SELECT seq {waiting})",
            f"DELETE {waiting}",
        ):
            self.database.write(Transaction.execute, sa.text(statement))

    def post(self, path: str, body: object = None) -> Any:
        return self.server.http.post(f"/api/v1/{path}", json=body).raise_for_status().json()

    def submit_batch(self, algorithm: str, count: int) -> None:
        self.post("runs/batch", {"runs": [{"algorithm": algorithm}] * count})

    def value(self, query: str) -> Any:
        return self.database.read(lambda tx: tx.execute(sa.text(query)).scalar_one())

    def stored_bytes(self) -> int:
        if self.database.is_postgresql:
            return int(self.value("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"))
        return int(self.value("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"))

    def last_seq(self) -> int:
        return int(self.value("SELECT coalesce(max(seq), 0) FROM runs"))

    def time_of_last(self, count: int, moments: str) -> float:
        """Wait for `count` values of the query's column `at`, and return the last.

        The times are stored, so the query can be polled seldom.
        """
        give_up = time.monotonic() + 600
        while self.value(f"SELECT count(at) FROM ({moments}) AS moments") < count:
            if time.monotonic() > give_up:
                sys.exit(f"After 10 minutes, some of these are still to come: {moments}")
            time.sleep(POLL_SECONDS)
        self.server.http.get("/metrics").raise_for_status()
        return float(self.value(f"SELECT max(at) FROM ({moments}) AS moments"))


class Host(ExitStack):
    """Starts installations of one kind.

    The loaded database is filled once, and copied for each installation.
    """

    def __init__(self, name: str, stored: int = 0) -> None:
        super().__init__()
        self.name, self.stored = name, stored
        self._is_filled = False

    def __enter__(self) -> "Host":
        self._root = self.enter_context(folder_on_disk())
        self.postgresql = self.enter_context(postgresql(durable=True)) if self.name == "celery" else None
        self._redis = self.enter_context(redis()) if self.postgresql else None
        if self.postgresql:
            self._age_the_log()
        return self

    def _age_the_log(self) -> None:
        """Give PostgreSQL log files to reuse, as it has after its first few checkpoints under load.

        A new server fills each 16 MB file with zeros first, and every commit waits for that.
        """
        assert self.postgresql
        self.postgresql.execute("ALTER SYSTEM SET min_wal_size = '1GB'")
        self.postgresql.execute("SELECT pg_reload_conf()")
        for _ in range(LOG_FILES):
            self.postgresql.execute("SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()")
        self.postgresql.execute("CHECKPOINT")

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._root))

    @contextmanager
    def install(
        self,
        manifests: Sequence[Any],
        *flags: object,
        is_loaded: bool = False,
        servers: int = 1,
        workers: int = 1,
    ) -> Iterator[Installation]:
        """Start an installation.

        An embedded one is a single process, whatever `servers` and `workers` say.
        """
        folder = self.new_folder()
        # The runs that wait are each over this quota, as after an operator has lowered it.
        templates = write_manifests(folder / "templates", *manifests, queue(BACKLOG, quota={"cpu": "500m"}))
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            url = stack.enter_context(self._database(folder, is_loaded))
            migrate.upgrade(database := stack.enter_context(closing(Database(url))))
            shared = ["--templates", templates, "--database-url", url, "--auth", *flags]
            shared += ["--redis-url", self._redis.url] if self._redis else []
            processes: list[Any] = [
                kind(folder, *shared, name=f"{kind.__name__.lower()}-{number}", program=NEXUS)
                for kind, count in (((Server, servers), (Worker, workers)) if self._redis else [(Server, 1)])
                for number in range(count)
            ]
            for process in processes:
                process.start()
                stack.callback(_stop, process)
            fronts = [each for each in processes if isinstance(each, Server)]
            token = fronts[0].sign_in()
            for server in fronts[1:]:
                server.http.headers.update(fronts[0].http.headers)
            eventually(lambda: {each["state"] for each in fronts[0].shards().values()} == {"ready"}, 90)
            backing = [each.process.pid for each in (self.postgresql, self._redis) if each]
            installation = Installation(fronts, processes[len(fronts) :], token, database, backing)
            eventually(lambda: installation.value(DISPATCHERS))
            # Its past runs are counted once for the console's charts, which must not be part of a figure.
            if is_loaded:
                eventually(lambda: installation.value("SELECT max(waiting) FROM activity"), 120)
            yield installation
            waiting = installation.value(f"SELECT count(lane) FROM runs WHERE queue = '{BACKLOG}'")
            if waiting != is_loaded * self.stored // 10:
                sys.exit(f"{waiting:,} runs are left waiting, so the database was not as stated.")

    @contextmanager
    def _database(self, folder: Path, is_loaded: bool) -> Iterator[str]:
        if is_loaded and not self._is_filled:
            self._fill()
        if not self.postgresql:
            if is_loaded:
                shutil.copy(self._root / "loaded.db", folder / "nexus.db")
            yield f"sqlite:///{folder}/nexus.db"
            return
        name = f"bench_{uuid.uuid4().hex}"
        self.postgresql.execute(f"CREATE DATABASE {name}" + " TEMPLATE loaded STRATEGY FILE_COPY" * is_loaded)
        yield self.postgresql.url(name)
        self.postgresql.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _fill(self) -> None:
        if self.postgresql:
            self.postgresql.execute("CREATE DATABASE loaded")
        url = self.postgresql.url("loaded") if self.postgresql else f"sqlite:///{self._root}/loaded.db"
        filler = Dispatcher(url, self._root)
        with closing(filler.database):
            filler.add_finished_runs(self.stored)
            filler.add_runs([(BACKLOG, configuration("1", "1Gi"))] * (self.stored // 10))
            filler.execute("DELETE FROM leases")
        if self.postgresql:  # Autovacuum would have done the same by now.
            self.postgresql.execute("VACUUM", database="loaded")
        self._is_filled = True


def _stop(process: Any) -> None:
    process.__exit__()
    if "Traceback" in process.log:
        sys.exit(process.log)
