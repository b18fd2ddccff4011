import threading
import uuid
from contextlib import closing, contextmanager

import pytest

from nexus.admission.capacity import ShardTerms
from nexus.catalog.manifests import read_manifest
from nexus.kube.cluster import Cluster
from nexus.runs.records import AttemptId
from nexus.shards.kubernetes.shard import KubernetesShard
from nexus.shards.local.shard import LocalShard
from nexus.templates.configuration import Configuration
from nexus.templates.jobs.render import Access, JobDetails, render_job
from tests.support.cluster.stand_in import stand_in_node
from tests.support.manifests import template
from tests.support.nexus import end_local_jobs
from tests.support.processes import eventually


class WatchedShard:
    """A shard, with every state that its watch has given."""

    def __init__(self, open_shard, folder):
        self.open_shard = open_shard
        self.folder = folder
        self.installation = uuid.uuid4().hex
        self.start()

    def start(self):
        self.shard, self.seen = self.open_shard(self.installation), []
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()

    def close(self):
        self.shard.close()
        self._watcher.join()

    def job(self, script, attempt=None, installation=None, **options):
        entry = read_manifest(template("test", script, **options), "test", "forbid")
        assert entry.problems == ()
        attempt = attempt or AttemptId(str(uuid.uuid4()), 1)
        details = JobDetails(installation or self.installation, attempt, "shard")
        return attempt, render_job(
            Configuration(algorithm="test", spec=entry.spec), details, Access("a", "b")
        )

    def launch(self, script, **options):
        attempt, job = self.job(script, **options)
        self.shard.create(job, str(self.folder))
        return attempt

    def until(self, attempt, condition):
        """The first state of the attempt's Job that meets the condition."""
        return eventually(
            lambda: [job for job in self.seen if job.attempt == attempt and condition(job)], 90
        )[0]

    def ended(self, attempt):
        return self.until(attempt, lambda job: job.ended)

    def _watch(self):
        for update in self.shard.watch():
            self.seen += update.jobs


@pytest.fixture
def local(tmp_path):
    def open_shard(installation):
        return LocalShard(ShardTerms("local", 9, is_local=True), tmp_path / "local", "nexus", installation)

    with closing(WatchedShard(open_shard, tmp_path)) as watched:
        yield watched
    end_local_jobs(tmp_path / "local")


@contextmanager
def watched_cluster(cluster, folder):
    def open_shard(installation):
        return KubernetesShard(ShardTerms("cluster", 9), Cluster(cluster.kubeconfig), "nexus", installation)

    with closing(WatchedShard(open_shard, folder)) as watched:
        yield watched
    cluster.delete_all_jobs()


@pytest.fixture
def kubernetes(cluster, tmp_path):
    with watched_cluster(cluster, tmp_path) as watched:
        yield watched


@pytest.fixture
def stand_in(control_plane, tmp_path):
    """The node that the chaos test uses for load."""
    with stand_in_node(control_plane, tmp_path), watched_cluster(control_plane, tmp_path) as watched:
        yield watched


@pytest.fixture(
    params=["local", *(pytest.param(name, marks=pytest.mark.slow) for name in ("kubernetes", "stand_in"))]
)
def either(request):
    return request.getfixturevalue(request.param)
