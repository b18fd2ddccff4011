import importlib.util
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from nexus.client import Client, Env
from nexus.client.private import PrivateServer
from tests.support import servers
from tests.support.installation import Installation
from tests.support.manifests import template, write_manifests
from tests.support.nexus import Server, end_local_jobs
from tests.support.nexus import nexus as command

HERE = Env(code=Path(__file__).parent)
# It is imported as a scientist's module is, from the top of its folder.
_SPEC = importlib.util.spec_from_file_location("work", HERE.code / "work.py")
work = sys.modules["work"] = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(work)
TAKES_CODE = {"allowedOverrides": ["code"], "runners": {"max": 2, "idleSeconds": 20}}
SHELL = """
curl -sf "$NEXUS_FILES_URL/in.txt" | tr a-z A-Z | curl -sf -T - "$NEXUS_FILES_URL/out/loud.txt"
curl -sf -d '{"progress": 0.5}' "$NEXUS_REPORT_URL"
test -z "$(curl -sf "$NEXUS_CHECKPOINT_URL")" && curl -sf -d state "$NEXUS_CHECKPOINT_URL"
curl -s --path-as-is -d x "$NEXUS_FILES_URL/../out.txt" > said; curl -sf "$NEXUS_CHECKPOINT_URL" >> said
curl -sf -T said "$NEXUS_RESULT_URL"
"""
JOB = """
from pathlib import Path
from nexus.client import File, current_run
import model

Path("out.txt").write_text(current_run().parameters()["text"].read_text() + model.WORD)
current_run().report(progress=1)
current_run().set_result({"out": File("out.txt")})
"""


def cli(server, *arguments, **options):
    return command(*arguments, environment={"NEXUS_URL": server.url, "NEXUS_TOKEN": server.token}, **options)


def python(name, **fields):
    return template(name, **{"command": "python3", "args": []} | fields)


def write_templates(folder):
    (folder / "own").mkdir(parents=True)
    (folder / "own/model.py").write_text('WORD = "first"\ndef word(n=0):\n    return WORD\n')
    (folder / "own/job.py").write_text(JOB)
    (folder / "plain.py").write_text("def one():\n    return 1\n")
    (folder / "racing.py").write_text((HERE.code / "work.py").read_text())
    own = {"code": {"path": "own"}}
    return write_manifests(
        folder,
        python("python", dispatch=TAKES_CODE),
        python("remembering", dispatch=TAKES_CODE | {"memoizeSeconds": 600}),
        python("own", dispatch=own | {"function": "model:word", "memoizeSeconds": 600}),
        python("own-job", args=["job.py"], dispatch=own),
        python("plain", dispatch={"function": "plain:one"}),
        python("plain-job", args=["plain.py"]),
        python("racing", dispatch={"function": "racing:numbered"}),
        template("shell", command="sh -ec", args=[SHELL]),
    )


def write_wheel(folder, name="tiny", version="1.0"):
    """Return the requirements that install it."""
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}\n")
        about = f"{name}-{version}.dist-info"
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    return ["--no-index", f"--find-links {folder}", name]


@pytest.fixture(scope="module", params=["embedded", pytest.param("celery", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    """On Celery the files are on S3, the runners call one server, and the tests another."""
    folder = tmp_path_factory.mktemp("functions")
    templates = write_templates(folder / "templates")
    flags = ["--auth", "--local-slots", 2, "--report-grace-seconds", 0]
    with ExitStack() as stack:
        if request.param == "embedded":
            server = stack.enter_context(Server(folder, "--templates", templates, *flags))
        else:
            url = stack.enter_context(request.getfixturevalue("postgresql").database())
            redis = stack.enter_context(servers.redis())
            installation = stack.enter_context(Installation(folder, url, redis.url))
            store = ["--object-store-url", f"s3://nexus/{folder.name}"]
            options = {"environment": request.getfixturevalue("s3")}
            public = installation.server("--auth", *store, **options)
            server = installation.server("--auth", "--public-url", public.url, *store, **options)
            installation.worker("--local-shard", "local", *flags, *store, **options)
        server.token, server.templates = server.sign_in(), templates
        yield server
        assert [log.name for log in folder.glob("*.log") if "Traceback" in log.read_text()] == []


@pytest.fixture
def nexus(server):
    with Client(server.url, server.token) as client:
        yield client


@pytest.fixture
def project(tmp_path):
    """A folder for a private server, which is stopped afterwards."""
    (folder := tmp_path / "project").mkdir()
    yield folder
    stop_private_server(folder)


def stop_private_server(folder):
    PrivateServer(folder).stop()
    end_local_jobs(folder / ".nexus/private/local")
    log = folder / ".nexus/private/server.log"
    assert not log.exists() or "Traceback" not in log.read_text()
