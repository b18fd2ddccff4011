import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from nexus.client import Client
from tests.support import servers
from tests.support.installation import Installation
from tests.support.manifests import GET, PUT, function, queue, template, write_manifests
from tests.support.nexus import Server

ONE = {"max": 1}
PLAIN = "echo process noted chatty accident with-helper value asynchronous about-itself variables"
FAMILY = """
import functools
import multiprocessing

from nexus.client import Client

nexus = Client()  # It is made before there is a run.
workers = functools.cache(lambda: multiprocessing.get_context("fork").Pool(1))

def submit(n):
    return nexus.submit("echo", {"n": n}).id

def delegate(n):
    return workers().apply(submit, [n])

def total(depth):
    return sum(nexus.map("family", [{"depth": depth - 1}] * 2).results()) if depth else 1
"""
GIVE_UP = f"""echo -1 | {PUT} "$NEXUS_RESULT_URL"
python3 -c 'from nexus.client import current_run; current_run().fail("stopped")'"""
# When asked to stop, the first attempt saves a checkpoint and gives up. The next returns the checkpoint.
PATIENT = f"""[ $NEXUS_ATTEMPT = 1 ] || {{ {GET} "$NEXUS_CHECKPOINT_URL" | {PUT} "$NEXUS_RESULT_URL"; exit; }}
save() {{ sleep 1; echo 42 | {PUT} "$NEXUS_CHECKPOINT_URL"; {GIVE_UP}; exit 0; }}
trap save TERM; echo ready; sleep 600 & wait"""
TRAINER = f"""echo "attempt $NEXUS_ATTEMPT"
give_up() {{ {GIVE_UP}; exit 0; }}
[ $NEXUS_ATTEMPT = 1 ] && {{ [ $RANK = 1 ] && sleep 1 && exit 7; trap give_up TERM; sleep 600 & wait; }}
echo $RANK | {PUT} "$NEXUS_RESULT_URL\""""
TEMPLATES = [
    *(function(name, runners=ONE) for name in PLAIN.split()),
    function("retried", "work:accident", runners=ONE, retries=2, fatal=[3]),
    function("brief", "work:accident", runners=ONE, deadline=2),
    function("fresh", "work:process", runners=ONE | {"maxRuns": 1}),
    function("pair", "work:noted", runners={"max": 2}),
    function("memoized", "work:process", runners=ONE, dispatch={"memoizeSeconds": 600}),
    function("family", "family:total", runners={"max": 2}),
    function("delegating", "family:delegate", runners=ONE),
    function("resumable", runners={"max": 2}, dispatch={"preemptible": True}),
    template("patient", PATIENT, dispatch={"preemptible": True}),
    template("urgent", "exit 0"),
    template("trainer", TRAINER, retries=1, dispatch={"replicas": 2}),
    queue("guaranteed", guaranteed={"pods": 2}),
]


def write_templates(folder, *more):
    write_manifests(folder, *TEMPLATES, *more)
    shutil.copy(Path(__file__).with_name("work.py"), folder)
    (folder / "family.py").write_text(FAMILY)
    return folder


@pytest.fixture(scope="module", params=["embedded", pytest.param("celery", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    """On Celery the runners call one server, and the tests another."""
    folder = tmp_path_factory.mktemp("runners")
    templates, flags = write_templates(folder / "templates"), ["--local-slots", 2, "--auth"]
    with ExitStack() as stack:
        if request.param == "embedded":
            server = stack.enter_context(Server(folder, "--templates", templates, *flags))
        else:
            url = stack.enter_context(request.getfixturevalue("postgresql").database())
            redis = stack.enter_context(servers.redis())
            installation = stack.enter_context(Installation(folder, url, redis.url))
            public = installation.server("--auth")
            server = installation.server("--auth", "--public-url", public.url)
            installation.worker("--local-shard", "local", *flags)
        server.token = server.sign_in()
        yield server
        assert [log.name for log in folder.glob("*.log") if "Traceback" in log.read_text()] == []


@pytest.fixture
def nexus(server):
    with Client(server.url, server.token) as client:
        yield client


@pytest.fixture
def start_server(tmp_path):
    with ExitStack() as stack:

        def start(*manifests, flags=(), **options):
            templates = write_templates(tmp_path / "templates", *manifests)
            flags = ["--templates", templates, "--local-slots", 2, *flags]
            server = stack.enter_context(Server(tmp_path, *flags, **options))
            return server, stack.enter_context(Client(server.url))

        yield start
    assert "Traceback" not in (tmp_path / "server.log").read_text()
