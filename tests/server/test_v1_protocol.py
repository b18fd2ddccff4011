import json
import re
import time
import uuid
from urllib.parse import quote

import pytest

UNKNOWN = "00000000-0000-4000-8000-000000000000"


def create(server, algorithm, query="", **fields):
    response = server.http.post(
        f"/algorithm/v1/run/{algorithm}{query}", json={"algorithmParameters": {}} | fields
    )
    assert response.status_code == 202, response.text
    assert list(response.json()) == ["requestId"]
    return response.json()["requestId"]


def read(server, route, algorithm, run_id):
    return server.http.get(f"/algorithm/v1/{route}/{algorithm}/requests/{run_id}")


def send(server, route, algorithm, run_id, **body):
    return server.http.post(f"/algorithm/v1/{route}/{algorithm}/requests/{run_id}", json=body)


def is_text(response, status):
    return (response.status_code, response.headers["content-type"].partition(";")[0]) == (
        status,
        "text/plain",
    )


def test_a_run_is_readable_at_once_and_ends_with_a_link_to_its_result(server):
    run_id = create(server, "echo", algorithmParameters={"a": [1, None]}, unknownField=None, tag=None)

    assert uuid.UUID(run_id).version == 4
    assert read(server, "results", "echo", run_id).status_code == 200
    server.finished(run_id)
    result = read(server, "results", "echo", run_id).json()
    assert server.http.get(result.pop("resultUri")).json() == {"a": [1, None]}
    assert result == {"requestId": run_id, "status": "COMPLETED", "runErrorMessage": ""}


def test_metadata_has_the_checkpoints_fields_and_no_null(server):
    parent = {"algorithmName": "hold", "requestId": create(server, "hold")}
    overrides = {"container": {}, "computeResources": {"limits": {"cpu": 2, "memory": None}}, "args": 5}
    fields = {"tag": "t", "requestApiVersion": "1.2", "payloadValidFor": "90m", "parentRequest": parent}
    run_id = create(server, "hold", algorithmParameters={"a": 1}, customConfiguration=overrides, **fields)
    server.started(run_id)

    response = read(server, "metadata", "hold", run_id)

    assert "null" not in response.text
    checkpoint = response.json()
    times = [checkpoint.pop(name) for name in ("received_at", "sent_at", "last_modified")]
    assert times == sorted(times)
    assert all(re.fullmatch(r"20\d\d-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", each) for each in times)
    assert checkpoint.pop("applied_configuration")["computeResources"] == {"limits": {"cpu": "2"}}
    assert server.http.get(checkpoint.pop("payload_uri")).content == b'{"a":1}'
    assert checkpoint.pop("job_uid")
    assert checkpoint.pop("received_by_host")
    assert checkpoint == {
        "algorithm": "hold",
        "id": run_id,
        "lifecycle_stage": "RUNNING",
        "result_uri": "",
        "algorithm_failure_cause": "",
        "algorithm_failure_details": "",
        "configuration_overrides": {"container": {}, "computeResources": {"limits": {"cpu": "2"}}},
        "content_hash": "NTYxYmFjYWY=",
        "api_version": "1.2",
        "tag": "t",
        "parent": parent,
        "payload_valid_for": "90m",
    }


def test_a_dry_run_has_a_job_and_launches_nothing(server):
    parent = {"algorithmName": "absent", "requestId": UNKNOWN}
    run_id = create(server, "new-form", "?dryRun=true", parentRequest=parent)

    checkpoint, job = (
        read(server, "metadata", "new-form", run_id).json(),
        read(server, "buffer", "new-form", run_id),
    )

    seen = [checkpoint[name] for name in ("lifecycle_stage", "job_uid", "result_uri", "sent_at")]
    assert seen == ["COMPLETED", "dry-run", "", "0001-01-01T00:00:00Z"]
    assert server.get(run_id)["shard"] is None
    assert is_text(job, 200)
    assert (job.json()["metadata"]["name"], job.json()["metadata"]["ownerReferences"][0]["uid"]) == (
        run_id,
        UNKNOWN,
    )


@pytest.mark.parametrize("query", ["?dryRun=True", "?dryRun=1", "?dryRun=false", "?notdryRun=true"])
def test_only_the_exact_value_makes_a_dry_run(server, query):
    assert not server.get(create(server, "silent", query))["dryRun"]


def test_no_credential_is_served_stored_or_logged(server):
    run_id = create(server, "hold")
    variables = server.variables_of(run_id)
    proofs = [variables["NEXUS_TOKEN"].rpartition(".")[2], variables["NEXUS_PAYLOAD_URL"].rpartition("=")[2]]
    server.http.get(variables["NEXUS_PAYLOAD_URL"])

    served = [read(server, route, "hold", run_id).content for route in ("buffer", "metadata", "results")]
    stored = [path.read_bytes() for path in server.data.rglob("*") if path.is_file() and path.name != "draft"]

    everything = b"".join([*served, *stored, json.dumps(server.get(run_id)).encode(), server.log.encode()])
    assert not any(proof.encode() in everything for proof in proofs)


@pytest.mark.parametrize("tag", ["a/b c+", "x/requests/y", "end/", "æ?#%2F\n", "😀" * 512], ids=range(5))
def test_any_tag_can_be_read_back(server, tag):
    ids = {create(server, algorithm, "?dryRun=true", tag=tag): algorithm for algorithm in ("echo", "silent")}

    results = server.http.get(f"/algorithm/v1/results/tags/{quote(tag, safe='+')}").json()

    assert {result["requestId"]: result["algorithmName"] for result in results} == ids


def test_a_tag_can_be_replaced(server):
    run_id = create(server, "silent", tag="before")

    assert send(server, "metadata/tags", "silent", run_id, newTag="after").json() == {}

    assert server.http.get("/algorithm/v1/results/tags/before").json() == []
    assert server.get(run_id)["tag"] == "after"


@pytest.mark.parametrize(
    ("route", "status"),
    [("results", 404), ("metadata", 400), ("buffer", 404), ("check", 404), ("payload", 404)],
)
def test_an_unknown_run_gives_the_status_that_the_client_survives(server, route, status):
    assert is_text(read(server, route, "echo", UNKNOWN), status)
    assert is_text(read(server, route, "another-algorithm", create(server, "silent")), status)


def test_writes_to_an_unknown_run(server):
    assert is_text(send(server, "cancel", "echo", UNKNOWN), 404)
    assert is_text(send(server, "metadata/tags", "echo", UNKNOWN, newTag="t"), 404)
    assert send(server, "complete", "echo", UNKNOWN, resultUri="x").status_code == 202


def test_a_cancel_answers_with_empty_text_and_records_who_and_why(server):
    run_id = create(server, "hold")

    assert is_text(send(server, "cancel", "hold", run_id, cancellationPolicy="background"), 400)
    response = send(
        server, "cancel", "hold", run_id, initiator="planner", reason="stale", cancellationPolicy=""
    )

    assert (is_text(response, 200), response.text) == (True, "")
    assert server.get(run_id)["error"] == {
        "cause": "Cancelled by 'planner'",
        "details": "Run cancelled, reason: 'stale'",
        "kind": None,
    }


@pytest.mark.parametrize(
    ("report", "result"),
    [
        ({"resultUri": "/tmp/r.json", "errorCause": ""}, ["COMPLETED", "/tmp/r.json", ""]),
        ({"resultUri": "", "errorCause": "boom)", "errorDetails": "trace"}, ["FAILED", "", "boom)"]),
    ],
)
def test_the_first_report_to_the_bare_receiver_ends_the_run(server, report, result):
    run_id = create(server, "hold")
    assert read(server, "check", "hold", run_id).json() == {"is_processed": False}

    answers = [send(server, "complete", "hold", run_id, **body) for body in (report, {"errorCause": "late"})]

    assert [(answer.status_code, answer.json()) for answer in answers] == [(202, {})] * 2
    assert read(server, "check", "hold", run_id).json() == {"is_processed": True}
    assert list(read(server, "results", "hold", run_id).json().values()) == [run_id, *result]


def test_an_attempts_credentials_work_for_its_own_run_and_its_own_lifetime(server):
    run_id, other_id = create(server, "hold"), create(server, "hold")
    variables = server.variables_of(run_id)
    complete = variables["NEXUS__CLIENT__RECEIVER"] + "/algorithm/v1/complete/hold/requests/"

    assert is_text(server.http.post(complete + other_id, json={}), 403)
    assert is_text(server.http.get(variables["NEXUS_PAYLOAD_URL"].replace(run_id, other_id)), 403)
    assert is_text(server.http.put(variables["NEXUS_RESULT_URL"].replace(run_id, other_id)), 403)
    assert server.http.get(variables["NEXUS_PAYLOAD_URL"]).status_code == 200
    server.cancel(run_id)

    assert is_text(server.http.get(variables["NEXUS_PAYLOAD_URL"]), 403)
    assert is_text(server.http.put(variables["NEXUS_RESULT_URL"], content=b"late"), 403)
    assert is_text(server.http.post(complete + run_id, json={}), 403)


def test_the_payload_route_redirects_to_a_signed_link_that_expires(server):
    run_id = create(server, "silent", algorithmParameters={"a": 1}, payloadValidFor="3s")

    redirect = read(server, "payload", "silent", run_id)

    link = redirect.headers["location"]
    assert (redirect.status_code, server.http.get(link).json()) == (302, {"a": 1})
    assert is_text(server.http.get(link.partition("?")[0]), 403)
    time.sleep(max(0, int(link.rpartition("to=")[2]) + 0.01 - time.time()))
    assert "expired" in server.http.get(link).text


@pytest.mark.parametrize(
    ("algorithm", "stage", "cause"),
    [
        ("silent", "COMPLETED", ""),
        ("fatal", "FAILED", "Algorithm encountered a fatal error during execution: Algorithm encountered"),
        (
            "overdue",
            "DEADLINE_EXCEEDED",
            "Algorithm exceeded its max allowed run time limit or retry attempt count.",
        ),
        ("unlaunchable", "SCHEDULING_FAILED", "Algorithm submission was buffered, but failed to launch"),
    ],
)
def test_each_ending_has_the_protocols_stage_and_cause(server, algorithm, stage, cause):
    run_id = create(server, algorithm)
    server.finished(run_id)

    result = read(server, "results", algorithm, run_id).json()

    assert (result["status"], result["resultUri"], result["runErrorMessage"][: len(cause)]) == (
        stage,
        "",
        cause,
    )
