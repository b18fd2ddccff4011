import uuid

import pytest

from tests.support.nexus import bearer


def submit(server, headers, algorithm, **fields):
    return server.http.post("/api/v1/runs", json={"algorithm": algorithm, **fields}, headers=headers)


def submitted(server, headers, algorithm, **fields):
    response = submit(server, headers, algorithm, **fields)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def cancel(server, headers, run_id, **body):
    return server.http.post(f"/api/v1/runs/{run_id}/cancel", json=body, headers=headers)


def history(server, run_id):
    return [entry["message"] for entry in server.get(run_id)["history"]]


def listed(server, headers, tag):
    ours = server.http.get("/api/v1/runs", params={"tag": tag}, headers=headers).json()["items"]
    upstreams = server.http.get(f"/algorithm/v1/results/tags/{tag}", headers=headers).json()
    assert [run["id"] for run in ours] == [result["requestId"] for result in upstreams]
    return {run["id"] for run in ours}


def token_of(server, run_id):
    return bearer(server.variables_of(run_id)["NEXUS_TOKEN"])


@pytest.fixture
def tag():
    return uuid.uuid4().hex


def test_a_submitter_keeps_to_its_algorithms_and_queues(server, tag):
    refused = [
        submit(server, server.of["echoer"], "silent", tag=tag),
        submit(server, server.of["researcher"], "echo", tag=tag),
        submit(server, server.of["echoer"], "echo", tag=tag, parent=server.submit("silent")),
        server.http.post(
            "/algorithm/v1/run/silent",
            json={"algorithmParameters": {}, "tag": tag},
            headers=server.of["echoer"],
        ),
    ]

    assert [response.status_code for response in refused] == [403] * 4
    assert "token:echoer (submitter of echo) may not submit silent" in refused[0].json()["detail"]
    assert server.runs(tag=tag) == []
    assert server.result(submitted(server, server.of["echoer"], "echo", parameters={"a": 1})) == b'{"a":1}'


def test_lists_and_tag_reads_filter_and_do_not_refuse(server, tag):
    echo, *silent = (server.submit(name, tag=tag, dryRun=True) for name in ("echo", "silent", "silent"))

    seen = {
        name: listed(server, server.of[name], tag) for name in ("viewer", "echoer", "holder", "researcher")
    }
    page = server.http.get(
        "/api/v1/runs", params={"tag": tag, "limit": 1}, headers=server.of["echoer"]
    ).json()
    templates = server.http.get("/api/v1/templates", headers=server.of["echoer"]).json()["items"]

    assert seen == {"viewer": {echo, *silent}, "echoer": {echo}, "holder": set(silent), "researcher": set()}
    assert ([run["id"] for run in page["items"]], page["nextCursor"]) == ([echo], None)
    assert [template["name"] for template in templates] == ["echo"]
    assert [server.http.get("/metrics", headers=server.of[name]).status_code for name in seen] == [
        200,
        403,
        403,
        403,
    ]


def test_a_run_is_cancelled_by_its_submitter_or_an_operator_and_the_history_names_both(server):
    own, others = (submitted(server, server.of["planner"], "hold") for _ in range(2))

    assert cancel(server, server.of["colleague"], own).status_code == 403
    assert submit(server, server.of["colleague"], "echo", parent=own).status_code == 403
    assert cancel(server, server.of["planner"], own).json()["submittedBy"] == "token:planner"
    server.http.post(f"/algorithm/v1/cancel/hold/requests/{others}", json={"initiator": "the night shift"})

    assert [history(server, run_id)[0] for run_id in (own, others)] == ["Accepted from token:planner."] * 2
    assert history(server, own)[-1] == "Cancelled by token:planner."
    assert history(server, others)[-1] == "Cancelled by token:admin, in the name of 'the night shift'."
    assert server.get(others)["error"]["cause"] == "Cancelled by 'the night shift'"


def test_callers_do_not_share_idempotency_keys(server, tag):
    ids = [
        submitted(server, server.of[name] | {"Idempotency-Key": tag}, "silent", dryRun=True)
        for name in ("planner", "colleague", "planner")
    ]

    assert ids[0] == ids[2] != ids[1]


def test_an_attempt_manages_its_descendants_with_its_submitters_rights(server, tag):
    root = submitted(server, server.of["holder"], "hold", tag=tag)
    sibling = submitted(server, server.of["holder"], "hold", tag=tag)
    child = submitted(server, token_of(server, root), "hold", tag=tag, parent=root)
    spawned = submitted(server, token_of(server, child), "hold", tag=tag)
    of_root, of_child = token_of(server, root), token_of(server, child)

    assert listed(server, of_root, tag) == {root, child, spawned}
    assert listed(server, of_child, tag) == {child, spawned}
    assert history(server, spawned)[0] == f"Accepted from token:holder, through run {child}."
    refused = [
        submit(server, token_of(server, spawned), "echo"),
        submit(server, of_root, "silent", parent=sibling),
        server.http.get(f"/api/v1/runs/{root}", headers=of_child),
        server.http.post(f"/algorithm/v1/complete/hold/requests/{child}", json={}, headers=of_root),
        *(cancel(server, of_root, run_id) for run_id in (root, sibling)),
    ]
    assert [response.status_code for response in refused] == [403] * 6
    assert cancel(server, of_root, spawned).status_code == 200
    assert history(server, spawned)[-1] == f"Cancelled by run {root}."

    cancel(server, server.of["holder"], root)
    assert server.http.get(f"/api/v1/runs/{child}", headers=of_root).status_code == 403


def test_a_completion_needs_that_runs_own_proof(server):
    run_id, other = server.submit("hold"), server.submit("hold")
    token, others_token = (server.variables_of(each)["NEXUS_TOKEN"] for each in (run_id, other))
    path = f"/algorithm/v1/complete/hold/requests/{run_id}"

    def complete(prefix="", headers=server.of["nobody"]):
        return server.http.post(prefix + path, json={"resultUri": "/r"}, headers=headers).status_code

    forged = others_token.replace(other, run_id)
    assert [complete(), complete(headers=bearer(forged))] == [401, 401]
    assert [complete(f"/attempts/{each}") for each in (others_token, forged, token[:-2])] == [403] * 3
    assert [complete(headers=each) for each in (bearer(others_token), server.of["planner"])] == [403] * 2
    assert server.get(run_id)["stage"] == "RUNNING"
    assert complete(f"/attempts/{token}") == 202
    assert server.get(run_id)["stage"] == "COMPLETED"
    server.http.post(f"/algorithm/v1/complete/hold/requests/{other}", json={})
    assert history(server, other)[-1] == "token:admin reported success."


def test_a_short_id_tells_only_of_runs_that_the_caller_may_read(server):
    runs = [{"algorithm": "silent", "dryRun": True}] * 127 + [{"algorithm": "echo", "dryRun": True}]
    *others, own = server.http.post("/api/v1/runs/batch", json={"runs": runs}).json()["ids"]
    sweeps = [
        server.http.post("/api/v1/sweeps", json={"algorithm": "echo", "id": f"abcdef{end}"}, headers=who)
        for end, who in (("01", server.of["echoer"]), ("02", {}))
    ]
    twin = next(each for each in others if sum(other[:6] == each[:6] for other in others) > 1)
    stranger = next(each for each in others if each[:6] != own[:6])

    def get(path, caller=None):
        return server.http.get(f"/api/v1/{path}", headers=server.of.get(caller))

    assert get(f"runs/{own[:8]}", "echoer").json()["id"] == own
    assert get(f"runs/{stranger[:13]}", "echoer").json()["detail"] == f"There is no run {stranger[:13]}."
    assert f"{twin[:6]} is ambiguous" in get(f"runs/{twin[:6]}").json()["detail"]
    assert get("sweeps/abcdef", "echoer").json()["id"] == sweeps[0].json()["id"]
    assert "ambiguous: it starts the ids of the sweeps abcdef01, abcdef02" in get("sweeps/abcdef").text


def test_a_signed_link_needs_no_token_and_cannot_be_altered(server):
    run, other = (server.finished(server.submit("echo", {"n": n})) for n in (1, 2))

    def fetch(link):
        return server.http.get(link, headers=server.of["nobody"])

    assert [fetch(run[link]).json() for link in ("payloadUri", "resultUri")] == [{"n": 1}] * 2
    assert fetch(run["resultUri"].replace(run["id"], other["id"])).status_code == 403
    assert fetch(run["resultUri"].replace("&to=", "&to=9")).status_code == 403


def test_a_large_upload_without_a_token_gets_its_refusal(server):
    response = server.http.post("/api/v1/runs", content=b" " * 30_000_000, headers=server.of["nobody"])

    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "nexus token create" in response.json()["detail"]
