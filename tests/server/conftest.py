from contextlib import ExitStack

import pytest

from tests.support.manifests import GET, PUT, UPSTREAM_STYLE, template, workgroup, write_manifests
from tests.support.nexus import Server

TEMPLATES = [
    template("echo", f'{GET} "$NEXUS_PAYLOAD_URL" | {PUT} "$NEXUS_RESULT_URL"'),
    template("silent"),
    template("fatal", "echo it broke; exit 3", fatal=[3]),
    template("overdue", "exec sleep 600", deadline=1),
    template("unlaunchable", command="no-such-program"),
    template(
        "hold", 'env > "$NEXUS_RUN_ID.draft"; mv "$NEXUS_RUN_ID.draft" "$NEXUS_RUN_ID.env"; exec sleep 600'
    ),
    workgroup("other-pool", "west"),
]


def write_templates(folder):
    write_manifests(folder, *TEMPLATES)
    (folder / "upstream.yaml").write_text(UPSTREAM_STYLE.read_text())
    return folder


@pytest.fixture(scope="package", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    """Many tests share this server. It has enough slots that no test waits for another's runs."""
    folder = tmp_path_factory.mktemp("server")
    with ExitStack() as stack:
        flags = ["--templates", write_templates(folder / "templates"), "--local-slots", 200]
        if request.param == "postgresql":
            flags += ["--database-url", stack.enter_context(request.getfixturevalue("postgresql").database())]
        server = stack.enter_context(Server(folder, *flags))
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def start_server(tmp_path):
    """Return a function that starts a server for this test alone."""
    with ExitStack() as stack:
        templates = write_templates(tmp_path / "templates")
        yield lambda *flags, **options: stack.enter_context(
            Server(tmp_path, "--templates", templates, *flags, **options)
        )
