"""The real stages over a real database and the real local shard, stepped by hand with a settable clock."""

import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec

from nexus.access.rights import ANYONE
from nexus.admission.capacity import ShardTerms
from nexus.catalog.cache import Catalog
from nexus.catalog.manifests import read_manifest
from nexus.controllers.clean_up import clean_up
from nexus.controllers.launch import launch
from nexus.controllers.logs import LogCollector
from nexus.controllers.supervise import Supervisor
from nexus.credentials import Credentials, SigningKeys
from nexus.dispatcher.conclude import conclude
from nexus.dispatcher.gates import GateController
from nexus.dispatcher.schedule import Scheduler
from nexus.runs.records import AttemptId
from nexus.runtime.context import AT_ONCE, Context, Periods
from nexus.runtime.snapshots import SnapshotReader
from nexus.service.attempts.exchange import Exchanges
from nexus.service.reading.explain import Explainer
from nexus.service.reading.logs import Follower
from nexus.service.submit.buffer import Buffer
from nexus.service.submit.intake import Intake, Submission
from nexus.service.submit.queue_publisher import QueuePublisher
from nexus.shards.local.shard import LocalShard
from nexus.shards.protocol import WatchUpdate
from nexus.store.migrate import installation_id
from nexus.store.objects import FolderStore
from nexus.store.queries import history, runs
from nexus.store.queries.fleet import leases
from nexus.store.queries.fleet import shards as shard_queries
from tests.support.manifests import template
from tests.support.nexus import end_local_jobs
from tests.support.processes import eventually

TEMPLATES = [
    template("sleep", "exec sleep 600"),
    template("pass"),
    template("fail", r"printf 'a\0b'; exit 3", fatal=[3]),
]
PERIODS = Periods(keep_jobs=300, start_grace=120, report_grace=0, retention=30 * 86_400)


class Clock:
    def __init__(self):
        self.now = 1_800_000_000.0

    def __call__(self):
        return self.now


class RecordedNotifier:
    def __init__(self):
        self.notifications, self.finished, self.woken = [], [], []

    def notify(self, controller, shard=None):
        self.notifications.append((controller, shard))

    def runs_finished(self, run_ids):
        self.finished += run_ids

    def wake(self, ids):
        self.woken += ids


class Pipeline:
    def __init__(self, database, folder, slots=2):
        self.database = database
        self.clock = database.clock
        self.folder = folder
        self.notifier = RecordedNotifier()
        credentials = Credentials(SigningKeys(["k" * 32]), lambda: "http://127.0.0.1:1")
        installation = database.read(installation_id)
        self.context = Context(
            database, FolderStore(folder / "objects"), credentials, self.notifier, installation, "us", PERIODS
        )
        self.scheduler = Scheduler(self.context)
        self.explainer = Explainer(self.context, SnapshotReader(self.context))
        self.catalog = Catalog(
            [lambda _: iter([[read_manifest(each, "test", "forbid") for each in self._manifests]])]
        )
        self.queues = QueuePublisher(self.context, self.catalog)
        self.define()
        self.buffer = Buffer(self.context, capacity=1000)
        self.intake = Intake(self.context, self.catalog, self.queues, self.buffer)
        self.exchanges = Exchanges(self.context, self.catalog, self.queues)
        self._calls = ThreadPoolExecutor(4)
        self.shards, self._supervisors, self.collectors = {}, {}, {}
        self.shard = self.add_shard("local", slots)
        self.supervisor = self._supervisors["local"]

    def define(self, *manifests):
        """Load these manifests beside the usual templates, in place of any that were defined before."""
        self._manifests = [*TEMPLATES, *manifests]
        self.catalog.follow(self.catalog.feeds[0], threading.Event())

    def add_shard(self, name, slots):
        terms = ShardTerms(name, slots, is_local=True, takes_every_run=True)
        shard = self.shards[name] = LocalShard(terms, self.folder / name, "nexus", self.context.installation)
        self._supervisors[name] = Supervisor(self.context, shard)
        self.collectors[name] = LogCollector(self.context, shard, self._calls)
        self.database.write(leases.take, leases.lease_name(name), "us", math.inf)
        self.database.write(shard_queries.register, terms, "here")
        self.supervise(name)
        return shard

    def lose(self, name):
        """Make the shard seem unreachable until it is next supervised."""
        self._supervisors[name].observe(WatchUpdate(problem="no answer"))

    def close(self):
        self.buffer.close()
        for collector in self.collectors.values():
            collector.close()
        self._calls.shutdown()
        for name, shard in self.shards.items():
            shard.close()
            end_local_jobs(self.folder / name)

    def submitting(
        self, algorithm="sleep", parameters=b"{}", key=None, spawner=None, caller=ANYONE, **fields
    ):
        return self.intake.submit(
            Submission(algorithm, msgspec.Raw(parameters), **fields), key, spawner, caller
        )

    def submit(self, *arguments, **fields):
        return asyncio.run(self.submitting(*arguments, **fields))

    def schedule(self):
        while self.scheduler.step() == AT_ONCE:
            pass

    def release(self):
        gate_controller = GateController(self.context)
        while gate_controller.step() == AT_ONCE:
            pass

    def launch(self, name="local"):
        launch(self.context, self.shards[name], self._calls)

    def supervise(self, name="local"):
        watch = self.shards[name].watch()
        self._supervisors[name].observe(next(watch))
        watch.close()

    def conclude(self):
        return conclude(self.context)

    def clean_up(self, name="local"):
        clean_up(self.context, self.shards[name], self._calls, self.collectors[name])

    def log(self, run_id, name="local"):
        """Collect logs until that of the run, whose Jobs are over, has been read to its end."""
        follower, texts = Follower(self.context, run_id, None), []

        def is_read():
            self.collectors[name].step()
            while pieces := follower.read():
                texts.extend(text for _, text in pieces)
            return follower.is_idle

        eventually(is_read)
        return "".join(texts)

    def advance(self, name="local"):
        self.schedule()
        self.launch(name)
        self.supervise(name)

    def start(self, *arguments, **fields):
        run_id = self.submit(*arguments, **fields)
        self.advance()
        return run_id

    def await_job_end(self, run_id):
        eventually(lambda: self.job(run_id).ended)

    def run(self, run_id):
        return self.database.read(runs.get, run_id)

    def reason(self, run_id):
        return self.explainer.reasons([self.run(run_id)])[0]

    def why(self, run_id):
        return self.explainer.why(self.run(run_id))

    def stages(self, *run_ids):
        return [self.run(run_id).stage for run_id in run_ids]

    def job(self, run_id):
        return self.shard.find(AttemptId(run_id, 1))

    def history(self, run_id):
        return [event.message for event in self.database.read(history.of_run, run_id)]

    def all_runs(self):
        return self.database.read(runs.newest, runs.RunFilter(), 100_000)

    def objects(self):
        return [path.name for path in (self.folder / "objects").iterdir()]
