from contextlib import ExitStack

import pytest

from tests.support.manifests import write_manifests
from tests.support.nexus import Server


@pytest.fixture
def start_server(database_url, tmp_path):
    """A server with these manifests and a local shard, on either database, signed in as an operator."""

    def start(*manifests):
        templates = write_manifests(tmp_path / "templates", *manifests)
        flags = ["--auth", "--templates", templates, "--database-url", database_url, "--local-slots", 20]
        server = stack.enter_context(Server(tmp_path, *flags, "--report-grace-seconds", 0))
        server.token, server.templates = server.sign_in(), templates
        return server

    with ExitStack() as stack:
        yield start
    assert "Traceback" not in (tmp_path / "server.log").read_text()
