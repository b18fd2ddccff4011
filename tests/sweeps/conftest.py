from contextlib import ExitStack

import pytest

from nexus.client import Client
from tests.server.conftest import start_server, write_templates  # noqa: F401
from tests.support.manifests import template, write_manifests
from tests.support.nexus import Server

SCHEMA = {
    "required": ["n"],
    "additionalProperties": False,
    "properties": {
        "n": {"type": "integer", "minimum": 0},
        "code": {"type": "string"},
        "rate": {"type": "number"},
    },
}


def python(name, source, **spec):
    """Return a template that runs `source`, which may use `run`, `parameters` and `Client`."""
    start = "from nexus.client import *; run = current_run(); parameters = run.parameters()\n"
    return template(name, command="python3 -c", args=[start + source], **spec)


def quick(name, source, **spec):
    """Return a template that starts fast, without the client. `source` sets `result` from `parameters`."""
    start = "import json, os, sys, urllib.request as u\n"
    start += "parameters = json.load(u.urlopen(os.environ['NEXUS_PAYLOAD_URL']))\n"
    end = "\nu.urlopen(os.environ['NEXUS_RESULT_URL'], json.dumps(result).encode())"
    return template(name, command="python3 -S -c", args=[start + source + end], **spec)


SQUARE = """
if parameters["n"] % 10 == 3 and not os.path.exists(parameters.get("code", "absent")):
    sys.exit(f"{parameters['n']} is unlucky")
result = {"square": parameters["n"] ** 2}
"""
TEMPLATES = [
    quick("square", SQUARE, fatal=[1], dispatch={"parameterSchema": SCHEMA}),
    quick("unique", "result = os.environ['NEXUS_RUN_ID']", dispatch={"memoizeSeconds": 600}),
    template("loud", "seq 20000"),
    python("total", "run.set_result(sum(each['square'] for each in run.inputs()))"),
    python(
        "parent",
        """
with Client() as nexus:
    children = [nexus.submit("square", {"n": 2}) for _ in range(2)] + nexus.map("square", [{"n": 4}]).runs
    results = [child.result() for child in children]
import os
if not os.path.exists(run.id):
    open(run.id, "w").close()
    raise SystemExit(1)
run.set_result(results)
""",
        retries=1,
    ),
    template(
        "talker",
        r'printf "one \033[2J $NEXUS_TOKEN\n"; until [ -e "$NEXUS_RUN_ID.go" ]; do sleep 0.05; done; '
        "seq 3000; printf last",
    ),
]


@pytest.fixture(scope="package", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps")
    with ExitStack() as stack:
        templates = write_manifests(write_templates(folder / "templates"), *TEMPLATES)
        flags = ["--templates", templates, "--local-slots", 50, "--report-grace-seconds", 0]
        if request.param == "postgresql":
            flags += ["--database-url", stack.enter_context(request.getfixturevalue("postgresql").database())]
        server = stack.enter_context(Server(folder, *flags))
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def nexus(server):
    with Client(server.url) as connected:
        yield connected


@pytest.fixture
def tag(request):
    return request.node.name
