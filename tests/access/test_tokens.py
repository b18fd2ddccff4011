import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nexus.access.rates import RateLimit
from nexus.errors import TooFast
from nexus.redaction import without_credentials
from nexus.settings import Settings
from tests.support.manifests import queue, write_manifests
from tests.support.nexus import bearer, nexus
from tests.support.processes import eventually


def test_a_token_works_until_it_is_revoked_or_expires_and_is_never_stored(start_server):
    server = start_server("--auth")
    assert "nobody_has_a_token" in server.log
    token, brief = (
        server.new_token("ci", "--algorithm", "echo,silent"),
        server.new_token("brief", "--days", 1e-9),
    )

    def manage(*arguments):
        return nexus("token", *arguments, "--data", server.data)

    assert server.cli("submit", "echo", "-p", "a=1", "--wait", "--token", token).stdout == '{"a":1}'
    assert "expired at" in server.cli("list", "--token", brief).stderr
    assert server.cli("list", "--token", f"{token}\r").returncode == 0
    assert "more than a token" in server.cli("list", "--token", f"Token 1 is stored.\r\n{token}").stderr
    assert manage("revoke", "ci").returncode == 0
    refusal = server.http.get("/api/v1/runs", headers=bearer(token))

    assert (refusal.status_code, "was revoked" in refusal.text) == (401, True)
    assert [
        (each["name"], each["state"], each["algorithms"])
        for each in json.loads(manage("list", "--json").stdout)
    ] == [
        ("ci", "revoked", ["echo", "silent"]),
        ("brief", "expired", []),
    ]
    secret = token.rpartition(".")[2].encode()
    assert [path for path in server.folder.rglob("*") if path.is_file() and secret in path.read_bytes()] == []


@pytest.mark.slow
def test_the_first_token_can_be_made_before_the_server_starts_and_bad_input_is_named(tmp_path):
    def manage(*arguments):
        return nexus("token", *arguments, cwd=tmp_path)

    assert "There is no database" in manage("list").stderr
    assert all(manage("create", "twin").stdout.startswith("nxt.") for _ in range(2))
    for arguments, cause in (
        (["revoke", "twin"], "Give an id"),
        (["revoke", "twine"], "Did you mean 'twin'"),
        (["create", "a b"], "letters, digits"),
        (["create", "a", "--algorithm", ""], "--algorithm '' is not a name"),
        (["create", "a", "--days", "nan"], "--days"),
    ):
        done = manage(*arguments)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_a_token_for_a_queue_that_does_not_exist_is_made_with_a_note(start_server, tmp_path):
    write_manifests(tmp_path / "templates", queue("research"))
    server = start_server()
    eventually(lambda: "research" in server.http.get("/api/v1/queues").text)

    done = nexus("token", "create", "ci", "--queue", "research", "--queue", "reserch", "--data", server.data)

    assert (done.returncode, done.stdout[:4]) == (0, "nxt."), done.stderr
    assert done.stderr.splitlines()[1:] == ["There is no queue reserch at present. Did you mean 'research'?"]


@pytest.mark.parametrize(
    ("flags", "demands"),
    [
        ({}, False),
        ({"auth": True}, True),
        ({"host": "0.0.0.0"}, True),
        ({"host": "::"}, True),
        ({"host": "0.0.0.0", "no_auth": True}, False),
    ],
)
def test_a_host_beyond_loopback_implies_authentication(flags, demands):
    assert Settings.load(flags, None).demands_tokens is demands


def test_a_caller_over_its_rate_gets_429_before_anything_is_stored_and_slows_no_other(start_server):
    server = start_server("--auth", "--rate-limit", 0.01, "--rate-burst", 3)
    hasty = bearer(server.sign_in())
    attempt = bearer(server.variables_of(server.submit("hold"))["NEXUS_TOKEN"])
    body = {"algorithmParameters": {"large": "x" * 100_000}}

    def submit(headers):
        return server.http.post("/algorithm/v1/run/silent", json=body, headers=headers)

    answers = [
        submit(headers) for headers in (hasty, attempt, hasty, attempt, bearer(server.new_token("calm")))
    ]

    assert [answer.status_code for answer in answers] == [202, 202, 429, 429, 202]
    assert 1 <= int(answers[2].headers["Retry-After"]) <= 100
    assert (len(server.runs()), len(list(server.data.glob("objects/*")))) == (4, 3)


@given(st.lists(st.floats(0, 2), max_size=200), st.floats(0.5, 50), st.integers(1, 10))
def test_no_more_get_through_than_the_burst_and_the_rate_allow_and_the_wait_is_enough(gaps, rate, burst):
    limit, now = RateLimit(rate, burst), 0
    for admitted, gap in enumerate(gaps, 1):
        now += gap
        try:
            limit.admit("a", now)
        except TooFast as refusal:
            now += refusal.retry_after
            limit.admit("a", now)
        assert admitted <= burst + now * rate + 1e-6


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach redis://:hunter2@cache:6379/0",
        "postgresql://nexus:p@ss:hunter2@db/nexus is down",
        "postgresql://db/nexus?user=a&password=hunter2",
        '{"url": "http://a/data/v1/payloads/a?from=1&sig=hunter2&to=2"}',
        "header Bearer eyJhbGciOiJub25lIn0.eyJzdWIiOiJhIn0.hunter2",
        "token=nxt.0123456789ab.hunter2",
    ],
)
def test_credentials_are_taken_out_of_log_lines(text):
    assert "hunter2" not in without_credentials(text)
    assert (
        without_credentials("no answer from https://east:6443/apis")
        == "no answer from https://east:6443/apis"
    )
