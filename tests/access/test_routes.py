"""Walks the route table, so that a new route is covered without anyone thinking of it."""

import re

import pytest
from fastapi.routing import iter_route_contexts

from nexus.access.rights import Caller, Grant, Role
from nexus.api.app import create_routes
from nexus.api.auth.policy import policy_of
from nexus.errors import Forbidden
from tests.support.nexus import bearer

ROUTES = [
    (method, route.path) for route in iter_route_contexts(create_routes().routes) for method in route.methods
]
OPEN = {"/livez", "/healthz", "/readyz", "/openapi.json", "/", "/console/{file}"}
SIGNED = ("/data/", "/attempts/")
LOGIN = {"/api/v1/login", "/api/v1/login/token", "/api/v1/login/refresh"}
CLOSED = [each for each in ROUTES if each[1] not in OPEN | LOGIN and not each[1].startswith(SIGNED)]
ABOUT_ONE_RUN = [(method, path) for method, path in CLOSED if "_id}" in path]


def call(server, method, path, run_id, headers):
    values = {
        "algorithm": "hold",
        "request_id": run_id,
        "run_id": run_id,
        "file": "app.js",
        "sha256": "a" * 64,
    }
    address = re.sub(r"\{(\w+)[^}]*\}", lambda match: values.get(match[1], "x"), path)
    body = {"newTag": "changed"} if "/tags/" in path else {"priority": 1} if "/priority" in path else {}
    body = None if method == "GET" else body
    return server.http.request(method, address, params={"duration": 0}, headers=headers, json=body)


def statuses(server, routes, run_id, headers):
    return {call(server, *route, run_id, headers).status_code for route in routes}


@pytest.fixture(scope="module")
def held(server):
    run_id = server.submit("hold", tag="untouched")
    server.started(run_id)
    yield run_id
    run = server.get(run_id)
    assert (run["stage"], run["tag"]) == ("RUNNING", "untouched")


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Basic YTpi", "Bearer nxt.000000000000.guess", "Bearer a.b.c"]
)
def test_every_route_but_the_declared_ones_refuses_a_stranger(server, held, header):
    headers = {"Authorization": header}

    assert len(CLOSED) >= 19
    assert statuses(server, [*CLOSED, ("GET", "/no/such/route"), ("PUT", "/healthz")], held, headers) == {401}
    assert statuses(server, [each for each in ROUTES if each[1].startswith(SIGNED)], held, headers) == {403}
    assert statuses(server, [("GET", path) for path in OPEN], held, headers) == {200}


def test_a_route_that_declares_nothing_is_for_operators_without_limits():
    policy = policy_of(lambda request: None)

    policy.check(Caller("a", (Grant(Role.OPERATOR),)))
    for grant in (Grant(Role.SUBMITTER), Grant(Role.OPERATOR, queues=("a",))):
        with pytest.raises(Forbidden):
            policy.check(Caller("a", (grant,)))


def test_a_viewer_can_change_nothing(server, held):
    reads = ("/api/v1/runs/finished", "/api/v1/runs/outcomes")
    changes = [(method, path) for method, path in CLOSED if method != "GET" and path not in reads]

    assert statuses(server, changes, held, server.of["viewer"]) == {403}


@pytest.mark.parametrize("caller", ["echoer", "echo-operator", "researcher"])
def test_no_route_lets_a_caller_near_a_run_beyond_its_limits(server, held, caller):
    assert statuses(server, ABOUT_ONE_RUN, held, server.of[caller]) == {403}


@pytest.mark.parametrize("caller", ["echoer", "echo-operator", "researcher"])
def test_only_an_operator_without_limits_changes_shards_and_queues(server, held, caller):
    changes = [(method, path) for method, path in CLOSED if "{name}" in path]

    assert (len(changes), statuses(server, changes, held, server.of[caller])) == (7, {403})


def test_an_attempts_token_opens_nothing_but_its_own_family(server, held):
    other = bearer(server.variables_of(server.submit("hold"))["NEXUS_TOKEN"])
    about_the_fleet = [
        ("GET", path)
        for path in (
            "/metrics",
            "/api/v1/events",
            "/api/v1/activity",
            "/api/v1/webhooks",
            "/api/v1/shards",
            "/api/v1/queues",
            "/api/v1/templates",
            "/api/v1/usage",
            "/api/v1/changes",
        )
    ]

    assert statuses(server, ABOUT_ONE_RUN + about_the_fleet, held, other) == {403}


def test_no_route_shows_a_reader_a_credential_that_can_write(server, held):
    leaky = server.submit("leaky")
    assert "[redacted]" in server.finished(leaky)["error"]["details"]
    assert "[redacted]" in server.logs(leaky)

    careless = server.submit("hold")
    own_address = server.variables_of(careless)["NEXUS_RESULT_URL"]
    server.http.post(
        own_address.replace("/result", f"/algorithm/v1/complete/hold/requests/{careless}"),
        json={"resultUri": own_address},
    )
    assert server.get(careless)["resultUri"].endswith("/attempts/[redacted]/result")

    shown = ""
    for algorithm, run_id in (("hold", held), ("leaky", leaky), ("hold", careless)):
        for method, path in CLOSED:
            if method == "GET":
                answer = call(
                    server, method, path.replace("{algorithm}", algorithm), run_id, server.of["viewer"]
                )
                shown += f"{answer.headers} {answer.text}"

    assert all(words in shown for words in ("OLD_TOKEN", "NEXUS_RUN_ID", "/data/v1/payloads/hold"))
    assert re.findall(r"nx[at]\.\w+", shown) == []


def test_the_description_says_which_routes_need_a_token(server):
    paths = server.http.get("/openapi.json").json()["paths"]

    guarded = {
        (method.upper(), path) for path in paths for method in paths[path] if paths[path][method]["security"]
    }

    assert guarded == {(method, path.replace(":any_text", "")) for method, path in CLOSED}
