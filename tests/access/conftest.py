from contextlib import ExitStack, closing

import pytest

from nexus.access.rights import Grant, Role
from nexus.access.tokens import ApiToken, digest_of, mint
from nexus.store.database import Database
from nexus.store.queries.fleet import tokens
from tests.server.conftest import start_server, write_templates  # noqa: F401
from tests.support.identity import IdentityServer
from tests.support.manifests import template, write_manifests
from tests.support.nexus import Server, bearer

GRANTS = {
    "viewer": Grant(Role.VIEWER),
    "planner": Grant(Role.SUBMITTER),
    "colleague": Grant(Role.SUBMITTER),
    "echoer": Grant(Role.SUBMITTER, algorithms=("echo",)),
    "holder": Grant(Role.SUBMITTER, algorithms=("hold", "silent")),
    "researcher": Grant(Role.SUBMITTER, queues=("research",)),
    "echo-operator": Grant(Role.OPERATOR, algorithms=("echo",)),
}
LEAKY = template(
    "leaky",
    'echo "$NEXUS_TOKEN $NEXUS_RESULT_URL"; exit 3',
    fatal=[3],
    runtimeEnvironment={"environmentVariables": [{"name": "OLD_TOKEN", "value": mint()[1]}]},
)


@pytest.fixture(scope="package", params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    """The tests are signed in as an operator. `server.of[NAME]` has the header of each other caller."""
    folder = tmp_path_factory.mktemp("guarded")
    with ExitStack() as stack:
        url = f"sqlite:///{folder}/nexus.db"
        if request.param == "postgresql":
            url = stack.enter_context(request.getfixturevalue("postgresql").database())
        templates = write_manifests(write_templates(folder / "templates"), LEAKY)
        flags = [
            "--templates",
            templates,
            "--database-url",
            url,
            "--local-slots",
            200,
            "--log-level",
            "debug",
        ]
        server = stack.enter_context(Server(folder, "--auth", *flags))
        server.sign_in()
        server.of = {"nobody": {"Authorization": ""}}
        with closing(Database(url)) as database:
            for name, grant in GRANTS.items():
                token_id, text = mint()
                database.write(tokens.add, ApiToken(token_id, name, grant, 0), digest_of(text))
                server.of[name] = bearer(text)
        yield server
        assert [
            words for words in ("Traceback", "nxt.", "nxa.", "sig=", "[redacted]") if words in server.log
        ] == []


@pytest.fixture(scope="module")
def identity():
    with IdentityServer() as identity:
        yield identity
