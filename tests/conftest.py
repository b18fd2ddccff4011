import gc
import os
from contextlib import closing
from pathlib import Path

import hypothesis
import pytest
import structlog

from nexus.store.database import Database
from tests.support import migrated, servers
from tests.support.cluster.control_plane import kubernetes, save_cpu
from tests.support.installation import Installation
from tests.support.pipeline import Clock, Pipeline
from tests.support.timings import SCALE_VARIABLE, never_rest

os.environ.setdefault(SCALE_VARIABLE, "0.3")
never_rest()
save_cpu()
gc.set_threshold(20_000, 20, 20)  # The `nexus` command does the same.
# By default, structlog takes half a second to draw each traceback in colour.
structlog.dev.ConsoleRenderer.get_active().exception_formatter = structlog.dev.plain_traceback
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

TESTS = Path(__file__).parent
LONGEST = [
    "deploy",
    "walk",
    "scale",
    "sdk",
    "monitoring",
    "functions",
    "runners",
    "access",
    "server",
    "schedules",
    "sweeps",
    "console",
]
# The tests in these folders set their own clock, so a busy machine does not upset them.
STEPPED = {"walk", "rules", "dispatcher", "controllers", "service", "maintenance"}
HEAVY_FIXTURES = {"postgresql", "redis", "s3", "control_plane", "cluster", "browser"}
# The parameters of a fixture that asks for a cluster only once it runs.
LATE_FIXTURES = {"kubernetes": "cluster", "stand_in": "control_plane"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs all the tests of a group. So one starts the real node, and others need no cluster."""

    def group_of(item):
        late = LATE_FIXTURES.get(getattr(item, "callspec", None) and item.callspec.params.get("either"))
        shared = (name for name in ("cluster", "control_plane") if name in {*item.fixturenames, late})
        return next(shared, f"{item.path.parent.name}.{item.path.stem}")

    def rank(item):
        """The longest go first, so that no process is left with one of them when the others have finished."""
        order = ["cluster", "control_plane", *LONGEST]
        return order.index(name) if (name := group_of(item).partition(".")[0]) in order else len(order)

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if HEAVY_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if STEPPED & set(item.path.relative_to(TESTS).parts):
            item.add_marker(pytest.mark.stepped)
    items.sort(key=rank)
    gc.freeze()  # Otherwise each full collection would walk all that the tests have imported.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"With CI=true no test may skip: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def postgresql():
    with servers.postgresql() as server:
        yield server


@pytest.fixture
def redis():
    with servers.redis() as server:
        yield server


@pytest.fixture
def scaled(postgresql, redis, tmp_path):
    """A migrated database and a Redis, on which a test starts servers and workers."""
    with (
        migrated.postgresql_database(postgresql) as url,
        Installation(tmp_path, url, redis.url) as installation,
    ):
        yield installation
    assert installation.logs_with_tracebacks() == []


@pytest.fixture(scope="session")
def s3():
    with servers.s3() as variables:
        yield variables


@pytest.fixture(scope="session")
def control_plane():
    """A cluster without nodes: its pods never start."""
    with kubernetes() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def cluster():
    """A cluster with a node that runs containers."""
    with kubernetes(with_node=True) as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request, tmp_path):
    """The database is empty. But if the test also takes `database`, it is migrated."""
    is_migrated = "database" in request.fixturenames
    if request.param == "sqlite":
        yield migrated.sqlite_file(tmp_path / "nexus.db") if is_migrated else f"sqlite:///{tmp_path}/nexus.db"
    else:
        server = request.getfixturevalue("postgresql")
        with migrated.postgresql_database(server) if is_migrated else server.database() as url:
            yield url


@pytest.fixture
def database(database_url):
    with closing(Database(database_url, Clock())) as database:
        yield database


@pytest.fixture
def pipeline(database, tmp_path):
    with closing(Pipeline(database, tmp_path)) as pipeline:
        yield pipeline
