import json
import sqlite3
import urllib.request
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nexus.runs.code import EXECUTOR_FUNCTION
from nexus.store.database import Database, Transaction
from nexus.store.schema import runs
from tests.support.processes import eventually


def v1(extra):
    return b'{"algorithmParameters": {}, %s}' % extra


def override(document):
    return v1(b'"customConfiguration": ' + document)


BAD_REQUESTS = {
    "is empty": b"",
    "not valid JSON: Input data was truncated": b'{"algorithmParameters": {',
    "not valid JSON: invalid character": b'{"algorithmParameters": {"a": NaN}}',
    "Expected `object`, got `array`": b"[]",
    "missing required field `algorithmParameters`": b"{}",
    "must be a JSON object": b'{"algorithmParameters": null}',
    "not valid UTF-8": b'{"algorithmParameters": {"a": "\xff"}}',
    "nested more than 128": b'{"algorithmParameters": {"a": %s}}' % (b"[" * 128 + b"]" * 128),
    "128 levels deep": b'{"algorithmParameters": {"a": %s}}' % (b"[" * 200_000),
    "got `int` - at `$.tag`": v1(b'"tag": 5'),
    "length <= 512 - at `$.tag`": v1(b'"tag": "%s"' % (b"x" * 513)),
    "`tag` contains a NUL": v1(b'"tag": "a\\u0000"'),
    "lone surrogate, \\ud800": v1(b'"tag": "\\ud83d\\ude00\\ud800"'),
    "lone surrogate, \\udc00": v1(b'"requestApiVersion": "\\udc00"'),
    "at `$.priority`": v1(b'"priority": 99999999999999999999999'),
    "no queue 'research'": v1(b'"queue": "research"'),
    "`payloadValidFor`: '2d' is not a duration": v1(b'"payloadValidFor": "2d"'),
    "missing required field `requestId`": v1(b'"parentRequest": {"algorithmName": "echo"}'),
    "`requestId` contains a NUL": v1(b'"parentRequest": {"algorithmName": "echo", "requestId": "\\u0000"}'),
    "parent is unknown": v1(b'"parentRequest": {"algorithmName": "echo", "requestId": "x"}'),
    "`customConfiguration`: must be a mapping": override(b"[]"),
    "limits.cpu`: 'lots' is not a quantity": override(b'{"computeResources": {"limits": {"cpu": "lots"}}}'),
    "memoryLimit`: '-1' is not a quantity": override(b'{"computeResources": {"memoryLimit": -1}}'),
    "deadlineSeconds`": override(b'{"runtimeEnvironment": {"deadlineSeconds": "5"}}'),
    "maximumRetries`": override(b'{"runtimeEnvironment": {"maximumRetries": 4294967296}}'),
    "Did you mean 'gpu-pool'": override(b'{"workgroupRef": {"name": "gpu-poll"}}'),
    "allowedOverrides": override(b'{"container": {"image": "mine"}}'),
    "larger than 65,536": override(b'{"a": "%s"}' % (b"x" * 70_000)),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_submission_gets_a_text_400_that_names_the_cause(server, cause):
    response = server.http.post("/algorithm/v1/run/echo", content=BAD_REQUESTS[cause])

    assert (response.status_code, response.headers["content-type"]) == (400, "text/plain; charset=utf-8")
    assert cause in response.text


def test_an_unknown_algorithm_names_the_nearest(server):
    response = server.http.post("/algorithm/v1/run/Ecko", json={"algorithmParameters": {}})

    assert response.text == "No valid configuration found for: Ecko. Did you mean 'echo'?"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/api/v1/runs", {"algorithm": "echo", "params": {}}, 400, "unknown field `params`"),
        ("GET", "/api/v1/runs?stage=DONE", None, 400, "`stage`"),
        ("GET", "/api/v1/runs?cursor=x", None, 400, "`cursor`"),
        ("GET", "/api/v1/runs?tag=%00", None, 400, "NUL"),
        ("GET", "/api/v1/runs/%00", None, 400, "NUL"),
        ("GET", "/api/v1/runs/x?wait=nan", None, 400, "`wait`"),
        ("GET", "/api/v1/runs/%ED%A0%80?wait=5", None, 404, "no run"),
        ("POST", "/api/v1/runs/x/cancel", None, 404, "no run x"),
        ("DELETE", "/api/v1/runs", None, 405, "no route"),
    ],
)
def test_errors_of_the_new_routes_are_problem_documents(server, method, path, body, status, cause):
    response = server.http.request(method, path, json=body)

    assert response.headers["content-type"] == "application/problem+json"
    assert response.status_code == response.json()["status"] == status
    assert cause in response.json()["detail"]


FIELDS = st.sampled_from(
    [
        "tag",
        "queue",
        "priority",
        "parentRequest",
        "algorithmName",
        "requestId",
        "payloadValidFor",
        "container",
        "versionTag",
        "computeResources",
        "limits",
        "requests",
        "cpu",
        "memory",
        "cpuLimit",
        "workgroupRef",
        "name",
        "runtimeEnvironment",
        "deadlineSeconds",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=[])),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.dictionaries(FIELDS, VALUES, max_size=2), VALUES)
def test_no_submission_makes_the_server_fail(server, fields, overrides):
    body = json.dumps({"algorithmParameters": {}, "customConfiguration": overrides, **fields})

    assert server.http.post("/algorithm/v1/run/new-form?dryRun=true", content=body).status_code in (202, 400)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "rebound.example.test"}, 403),
        ({"Host": "127.0.0.1.example.test"}, 403),
        ({"Host": "[bad"}, 403),
        ({"Origin": "https://example.test"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_on_loopback_a_foreign_host_or_origin_is_refused(server, headers, status):
    assert server.http.get("/api/v1/runs?limit=1", headers=headers).status_code == status
    submitted = server.http.post("/api/v1/runs", json={"algorithm": "silent"}, headers=headers)
    assert submitted.status_code == (202 if status == 200 else status)


def test_the_public_urls_host_is_ours(start_server):
    server = start_server("--public-url", "https://nexus.example.test/base/")

    for headers in (
        {"Host": "nexus.example.test"},
        {"Origin": "https://nexus.example.test"},
        {"Origin": server.url},
    ):
        assert server.http.get("/readyz", headers=headers).status_code == 200
    assert server.get(server.submit("silent"))["payloadUri"].startswith(
        "https://nexus.example.test/base/data/v1/"
    )


def begin_upload(server, size, sent=b""):
    connection = server.connect()
    connection.sendall(
        b"POST /api/v1/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (size, sent)
    )
    return connection


def test_bodies_are_limited_one_by_one_and_all_together(start_server):
    server = start_server("--max-body-size", "1MB", "--max-bytes-in-flight", "1.5MB")
    large = {"algorithm": "silent", "parameters": {"a": "x" * 900_000}}

    with begin_upload(server, 10**12) as unsent:
        assert unsent.recv(100).startswith(b"HTTP/1.1 413")
    assert server.http.post("/api/v1/runs", content=iter([b" " * 600_000] * 2)).status_code == 413

    def submit_beside_a_stalled_upload():
        with begin_upload(server, 1_000_000, b" " * 999_000):
            assert server.submit("silent")
            response = server.http.post("/api/v1/runs", json=large)
        return response.is_error and response  # If the two overlapped, the stalled one may have lost.

    refused = eventually(submit_beside_a_stalled_upload)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    eventually(lambda: server.http.post("/api/v1/runs", json=large).is_success)


def test_a_client_that_sends_all_before_it_reads_still_gets_the_refusal(start_server):
    server = start_server("--max-body-size", "1MB")

    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(f"{server.url}/api/v1/runs", b" " * 50_000_000)

    with refusal.value as response:
        assert (response.status, b"limit of 1,000,000 bytes" in response.read()) == (413, True)


def test_a_full_buffer_says_when_to_retry_and_stores_only_what_it_accepted(start_server):
    server = start_server("--max-buffered-runs", 2)

    with closing(sqlite3.connect(server.data / "nexus.db")) as blocker, ThreadPoolExecutor(3) as pool:
        blocker.execute("BEGIN IMMEDIATE")
        body = {"algorithm": "silent", "dryRun": True}
        posts = [pool.submit(server.http.post, "/api/v1/runs", json=body) for _ in range(3)]
        refused = next(as_completed(posts)).result()
        blocker.rollback()

    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "2 submissions are already waiting" in refused.text
    assert sum(post.result().is_success for post in posts) == len(server.runs()) == 2


def test_a_run_whose_stored_code_cannot_be_read_spoils_no_list(database_url, start_server):
    server = start_server("--database-url", database_url)
    stored = ["{bad", '{"function": "a:b", "addedLater": 1}', json.dumps({"function": EXECUTOR_FUNCTION})]
    ids = [server.finished(server.submit("echo", dryRun=True))["id"] for _ in stored]
    with closing(Database(database_url)) as database:
        for run_id, code in zip(ids, stored, strict=True):
            database.write(Transaction.execute, runs.update().where(runs.c.id == run_id).values(code=code))

    assert [run["function"] for run in server.runs()] == [None, "a:b", None]
    assert [server.get(each)["code"].get("function") for each in ids] == [None, "a:b", EXECUTOR_FUNCTION]
