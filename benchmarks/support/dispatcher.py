"""Runs the real dispatcher over a real database, with shards and runs that exist only as rows."""

import logging
import math
import time
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import sqlalchemy as sa
import structlog

from nexus.admission.capacity import ShardTerms
from nexus.admission.lanes import Lane
from nexus.credentials import Credentials, SigningKeys
from nexus.dispatcher.schedule import Scheduler
from nexus.placement import Node
from nexus.runs.ids import run_ids
from nexus.runs.records import Blob
from nexus.runtime.context import Context, Controller, Periods
from nexus.service.submit.buffer import MAX_BATCH
from nexus.store import migrate
from nexus.store.database import Database, Transaction
from nexus.store.objects import FolderStore
from nexus.store.queries.fleet import leases, nodes, queues
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.transitions.accept import NewRun, store_all
from nexus.templates.configuration import Configuration
from nexus.templates.models import QueueSpec, TemplateSpec
from tests.support.manifests import asking, template

FILL_STEP = 25_000
# One run in fifty has failed, ten share a tag, and 5,000 make a sweep. Their ids are scattered among the ids
# of new runs.
FILL = """
    WITH RECURSIVE numbers (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})
    INSERT INTO runs (id, algorithm, stage, tag, queue, rank, configuration_id, content_hash,
        received_by_host, received_at, modified_at, finished_at, payload_size, payload_body,
        sweep_id, sweep_row)
    SELECT (n / 256 * 7919 % 9000 + 1000) || '-' || n, 'bench',
        CASE WHEN n % 50 = 0 THEN 'FAILED' ELSE 'COMPLETED' END, 'tag-' || (n / 10),
        'default', 0, configuration_id, '', 'bench', received_at, received_at, received_at, 2, payload_body,
        'sweep-' || (n / 5000), n % 5000 + 1
    FROM numbers, runs WHERE seq = 1
"""
# They are metered, as old attempts are. Otherwise the meter would work through them during a measurement.
FILL_ATTEMPTS = """
    INSERT INTO attempts
        (run_seq, number, shard, shape, state, job_uid, assigned_at, launched_at, ended_at, is_metered)
    SELECT seq, 1, 'east', '', 'REMOVED', id, received_at, received_at, received_at, true FROM runs
    WHERE seq > {first} AND seq <= {last} + 1
"""
FILL_HISTORY = """
    INSERT INTO history (transaction_id, run_seq, at, stage, message)
    SELECT transaction_id, run_seq, at, stage, 'One of four more lines.'
    FROM history, (SELECT 1 UNION ALL SELECT 2 UNION ALL SELECT 3 UNION ALL SELECT 4) AS four
    WHERE run_seq > {first} AND run_seq <= {last} + 1
"""


class NoSignals:
    def notify(self, controller: Controller, shard: str | None = None) -> None:
        pass

    def runs_finished(self, run_ids: Sequence[str]) -> None:
        pass

    def wake(self, ids: Collection[str]) -> None:
        pass


def configuration(cpu: str, memory: str, *, is_overridden: bool = False, **dispatch: Any) -> Configuration:
    resources = asking(cpu, memory)
    return Configuration(
        algorithm="bench",
        spec=TemplateSpec.model_validate(
            template("bench", computeResources=resources, dispatch=dispatch)["spec"]
        ),
        overrides={"computeResources": resources} if is_overridden else None,
    )


class Dispatcher:
    def __init__(self, url: str, folder: Path) -> None:
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
        self.database = Database(url)
        migrate.upgrade(self.database)
        self.context = Context(
            self.database,
            FolderStore(folder / "objects"),
            Credentials(SigningKeys(["k" * 32]), lambda: "http://127.0.0.1:1"),
            NoSignals(),
            self.database.read(migrate.installation_id),
            "bench",
            Periods(keep_jobs=0, start_grace=120, report_grace=0, retention=1e9),
        )
        lease = self.database.write(leases.take, leases.DISPATCHER, "bench", math.inf)
        assert lease
        self._scheduler = Scheduler(self.context.under(lease))

    def add_shard(self, name: str, max_pending: int, its_nodes: Sequence[Node] = ()) -> None:
        write = self.database.write
        write(leases.take, leases.lease_name(name), "bench", math.inf)
        write(shard_queries.register, ShardTerms(name, max_pending), "bench", has_node_cache=True)
        write(shard_queries.set_problem, name, None)
        write(nodes.replace, name, its_nodes)

    def add_queues(self, count: int) -> list[str]:
        specs = {
            f"queue-{index}": QueueSpec(weight=1 + index % 4, quota={"cpu": "1M"}) for index in range(count)
        }
        self.database.write(queues.publish, specs, ())
        return list(specs)

    def add_runs(self, runs: Iterable[tuple[str, Configuration]]) -> None:
        ids = run_ids()
        new = (
            NewRun(next(ids), each, Blob(2, b"{}"), "", queue, Lane.of(queue, each, 0).key, time.time(), "")
            for queue, each in runs
        )
        while batch := list(islice(new, MAX_BATCH)):
            self.database.write(store_all, batch)
        if self.database.is_postgresql:  # As autovacuum soon would.
            self.execute("ANALYZE")

    def add_finished_runs(self, count: int) -> None:
        """Fill an empty database with finished runs. They are copies of one run, which is then cancelled."""
        self.add_runs([("default", configuration("1", "1Gi"))])
        for first in range(1, count, FILL_STEP):
            for statement in (FILL, FILL_ATTEMPTS, FILL_HISTORY):
                self.execute(statement.format(first=first, last=min(count, first + FILL_STEP - 1)))
        self.execute(
            "UPDATE runs SET stage = 'CANCELLED', finished_at = received_at, lane = NULL WHERE seq = 1"
        )
        if self.database.is_postgresql:  # Autovacuum would soon do the same.
            self.execute("ANALYZE")

    def timed_round(self) -> float:
        """The seconds that one step takes to read, decide and commit the attempts."""
        began = time.perf_counter()
        self._scheduler.step()
        return time.perf_counter() - began

    def execute(self, statement: str) -> list[sa.Row[*tuple[Any, ...]]]:
        def run(tx: Transaction) -> list[sa.Row[*tuple[Any, ...]]]:
            result = tx.execute(sa.text(statement))
            return list(result) if result.returns_rows else []

        return self.database.write(run)
