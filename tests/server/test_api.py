import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.manifests import template, write_manifests
from tests.support.processes import eventually


def test_parameters_come_back_byte_for_byte(server):
    parameters = b'{"z": 1.10, "big": %s, "a": [1e999, -0.0, null], "t": "<\\u0000 \xc3\xa9>", "z": 2}' % (
        b"9" * 5000
    )

    accepted = server.http.post(
        "/api/v1/runs", content=b'{"algorithm": "echo", "parameters": %s}' % parameters
    )

    address = accepted.headers["location"]
    assert parameters in server.http.get(address, params={"wait": 60}).content
    assert server.http.get(f"{address}/result").content == parameters


def test_waiting_ends_with_the_run_or_with_the_time(server):
    run_id = server.submit("hold")
    server.started(run_id)

    assert server.get(run_id, wait=0.1)["reason"] == "Running on shard local."
    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(server.get, run_id, 3600) for _ in range(3)]
        server.cancel(run_id)
        assert [waiter.result(30)["stage"] for waiter in waiters] == ["CANCELLED"] * 3


def test_lists_are_filtered_and_paged_newest_first(server):
    tag = str(uuid.uuid4())
    ids = [server.submit("silent", tag=tag, dryRun=True) for _ in range(5)]
    child = server.submit("hold", tag=tag, parent=ids[0])
    server.cancel(child)

    def listed(**query):
        return [run["id"] for run in server.runs(tag=tag, **query)]

    assert listed(limit=2) == listed(limit=6) == [child, *reversed(ids)]
    assert listed(algorithm="hold") == listed(stage="CANCELLED") == listed(parent=ids[0]) == [child]


def test_the_result_route_tells_each_case_apart(server):
    def result_after(**report):
        run_id = server.submit("hold")
        if report:
            server.http.post(f"/algorithm/v1/complete/hold/requests/{run_id}", json=report)
        return server.http.get(f"/api/v1/runs/{run_id}/result")

    assert result_after().status_code == 409
    assert "boom" in result_after(errorCause="boom").json()["detail"]
    assert result_after(resultUri="").status_code == 204
    assert result_after(resultUri="https://example.test/r").headers["location"] == "https://example.test/r"
    assert "/tmp/r.json" in result_after(resultUri="/tmp/r.json").json()["detail"]


def test_a_result_keeps_its_type_but_cannot_run_as_a_page(server):
    run_id = server.submit("hold")
    url = server.variables_of(run_id)["NEXUS_RESULT_URL"]

    answers = [
        server.http.put(url, content=body, headers={"Content-Type": "text/html"}) for body in (b"<b>", b"2")
    ]

    result = server.http.get(server.get(run_id)["resultUri"])
    assert [answer.json() for answer in answers] == [{"stored": True}, {"stored": False}]
    assert (result.content, result.headers["content-type"]) == (b"<b>", "text/html")
    assert "sandbox" in result.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("path", "body", "refusal"),
    [
        ("/api/v1/runs", {"algorithm": "silent"}, 409),
        ("/algorithm/v1/run/silent", {"algorithmParameters": {}}, 400),
    ],
)
def test_both_routes_take_an_idempotency_key(server, path, body, refusal):
    headers = {"Idempotency-Key": str(uuid.uuid4())}

    with ThreadPoolExecutor(8) as pool:
        answers = set(pool.map(lambda _: server.http.post(path, json=body, headers=headers).text, range(16)))

    assert len(answers) == 1
    assert server.http.post(path, json=body | {"priority": 1}, headers=headers).status_code == refusal


def test_the_openapi_document_is_whole(server):
    document = server.http.get("/openapi.json").json()

    named = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert named <= set(document["components"]["schemas"])
    for path, operations in document["paths"].items():
        for operation in operations.values():
            declared = {each["name"] for each in operation.get("parameters", []) if each["in"] == "path"}
            assert declared == set(re.findall(r"{(\w+)}", path))
    assert "RunRequest" in json.dumps(document["paths"]["/api/v1/runs"]["post"]["requestBody"])
    assert server.http.get("/readyz").status_code == 200


def test_the_folder_is_reloaded_and_a_waiting_run_keeps_its_configuration(start_server, tmp_path):
    folder = write_manifests(tmp_path / "templates", template("changing", "exit 0"))
    server = start_server("--local-slots", 1)
    blocker, frozen = server.submit("hold"), server.submit("changing")
    server.reason_mentions(frozen, "no free slot")

    write_manifests(
        folder, template("changing", "exit 3", fatal=[3]), template("broken", command=5), template("new")
    )
    eventually(lambda: "new" in server.template_names())
    server.cancel(blocker)

    assert [server.finished(each)["stage"] for each in (frozen, server.submit("changing"))] == [
        "COMPLETED",
        "FAILED",
    ]
    refusal = server.http.post("/api/v1/runs", json={"algorithm": "broken"}).json()["detail"]
    assert "broken.NexusAlgorithmTemplate.yaml: spec.command: must be text" in refusal
    assert "manifest_broken" in server.log
    (folder / "new.NexusAlgorithmTemplate.yaml").unlink()
    eventually(lambda: "new" not in server.template_names())


def test_a_named_local_shard_takes_only_its_own_workgroups(start_server):
    server = start_server("--local-shard", "west")

    routed = server.submit("silent", customConfiguration={"workgroupRef": {"name": "other-pool"}})

    assert server.finished(routed)["shard"] == "west"
    server.reason_mentions(server.submit("old-form"), "needs shard east, but there is only west")


def test_local_processes_are_no_fallback_for_missing_clusters(start_server, tmp_path):
    (tmp_path / "shards").mkdir()
    server = start_server("--shards", tmp_path / "shards")

    run_id = server.submit("silent")

    assert "no shards" in server.get(run_id, wait=0.5)["reason"]
    assert server.cancel(run_id)["stage"] == "CANCELLED"
