import gc
import os
import shutil
from collections import defaultdict
from contextlib import closing

import hypothesis
import pytest

from nexus.store.database import Database
from nexus.store.migrate import upgrade
from tests.support import servers
from tests.support.cluster.control_plane import kubernetes, save_cpu
from tests.support.installation import Installation
from tests.support.pipeline import Clock, Pipeline
from tests.support.timings import SCALE_VARIABLE, never_rest

os.environ.setdefault(SCALE_VARIABLE, "0.3")
never_rest()
save_cpu()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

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
HEAVY_FIXTURES = {"postgresql", "redis", "s3", "control_plane", "cluster", "browser"}
# The parameters of a fixture that asks for a cluster only once it runs.
LATE_FIXTURES = {"kubernetes": "cluster", "stand_in": "control_plane"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs all the tests of a group. So one starts the real node, and others need no cluster."""
    fixtures = defaultdict(set)
    for item in items:
        late = LATE_FIXTURES.get(getattr(item, "callspec", None) and item.callspec.params.get("either"))
        fixtures[item.path] |= {*item.fixturenames, late}
        if HEAVY_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)

    def group_of(item):
        shared = (name for name in ("cluster", "control_plane") if name in fixtures[item.path])
        return next(shared, f"{item.path.parent.name}.{item.path.stem}")

    def rank(item):
        """The longest go first, so that no process is left with one of them when the others have finished."""
        order = ["cluster", "control_plane", *LONGEST]
        return order.index(name) if (name := group_of(item).partition(".")[0]) in order else len(order)

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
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
    with postgresql.database() as url, Installation(tmp_path, url, redis.url) as installation:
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


@pytest.fixture(scope="session")
def migrated_sqlite(tmp_path_factory):
    path = tmp_path_factory.mktemp("migrated") / "nexus.db"
    with closing(Database(f"sqlite:///{path}")) as database:
        upgrade(database)
    return path


@pytest.fixture(scope="session")
def migrated_postgresql(postgresql):
    postgresql.execute("CREATE DATABASE migrated")
    with closing(Database(postgresql.url("migrated"))) as database:
        upgrade(database)
    return "migrated"


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request, tmp_path):
    """The database is empty. But if the test also takes `database`, it is a copy of one that is migrated."""
    is_migrated = "database" in request.fixturenames
    if request.param == "sqlite":
        if is_migrated:
            shutil.copy(request.getfixturevalue("migrated_sqlite"), tmp_path)
        yield f"sqlite:///{tmp_path}/nexus.db"
    else:
        template = request.getfixturevalue("migrated_postgresql") if is_migrated else "template1"
        with request.getfixturevalue("postgresql").database(template) as url:
            yield url


@pytest.fixture
def database(database_url):
    with closing(Database(database_url, Clock())) as database:
        upgrade(database)
        yield database


@pytest.fixture
def pipeline(database, tmp_path):
    with closing(Pipeline(database, tmp_path)) as pipeline:
        yield pipeline
