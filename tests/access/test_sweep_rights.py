import pytest

from tests.support.manifests import PUT, template, write_manifests
from tests.support.nexus import bearer
from tests.support.processes import eventually


def post(server, caller, path, **body):
    return server.http.post(f"/api/v1/{path}", json=body, headers=server.of[caller])


def get(server, caller, path, headers=(), **query):
    return server.http.get(f"/api/v1/{path}", params=query, headers=server.of[caller] | dict(headers))


@pytest.fixture(scope="module")
def planners(server):
    sweep = post(server, "planner", "sweeps", algorithm="fatal", resumeKey="k").json()["id"]
    runs = [{"algorithm": "fatal", "tag": "private"}]
    (run_id,) = post(server, "planner", "runs/batch", runs=runs, sweep=sweep).json()["ids"]
    server.finished(run_id)
    return sweep, run_id


@pytest.mark.parametrize("caller", ["echoer", "researcher"])
def test_a_sweep_beyond_a_callers_limits_shows_nowhere(server, planners, caller):
    sweep, run_id = planners

    def updates(caller):
        answers = [
            get(server, caller, f"sweeps/{sweep}/failures"),
            get(server, caller, "results", sweep=sweep),
            get(server, caller, "results", tag="private"),
            get(server, caller, "events", {"Last-Event-ID": "0-0"}, tag="private", duration=0),
            post(server, caller, "runs/finished", ids=[run_id]),
        ]
        seen = [answer.is_success and run_id in answer.text for answer in answers]
        return {
            *seen,
            sweep in get(server, caller, "sweeps").text,
            get(server, caller, f"sweeps/{sweep}").is_success,
        }

    eventually(lambda: updates("viewer") == {True})
    assert updates(caller) == {False}
    assert "that you may read" in post(server, "echoer", "runs", algorithm="echo", after=[run_id]).text


def test_last_never_names_another_callers_sweep(server, planners):
    assert get(server, "planner", "sweeps/last").json()["owner"] == "token:planner"
    assert get(server, "researcher", "sweeps/last").status_code == 404


def test_a_colleague_can_neither_resume_extend_throttle_retry_nor_cancel_it(server, planners):
    sweep, run_id = planners
    held = post(server, "planner", "runs", algorithm="hold", tag="private-hold").json()["id"]

    assert post(server, "colleague", "sweeps", algorithm="fatal", resumeKey="k").json()["id"] != sweep
    assert post(server, "colleague", "sweeps", algorithm="fatal", id=sweep, maxParallel=1).status_code == 409
    assert (
        post(server, "colleague", "runs/batch", runs=[{"algorithm": "fatal"}], sweep=sweep).status_code == 403
    )
    for action, selection, wanted in (
        ("retry", {"sweep": sweep}, run_id),
        ("cancel", {"tag": "private-hold"}, held),
    ):
        answer = post(server, "colleague", f"runs/{action}", runs=selection).json()
        assert (answer["done"], list(answer["refused"])) == ({}, [wanted])
    assert (server.get(held)["finished"], get(server, "viewer", f"sweeps/{sweep}").json()["maxParallel"]) == (
        False,
        None,
    )


def test_a_batch_is_held_to_the_callers_limits_run_by_run(server):
    answer = post(server, "echoer", "runs/batch", runs=[{"algorithm": "echo"}, {"algorithm": "hold"}])

    assert [(each["index"], "may not submit" in each["detail"]) for each in answer.json()["errors"]] == [
        (1, True)
    ]


def test_a_result_is_reused_only_for_the_caller_who_made_it(server):
    memoized = template("memo", f'echo 1 | {PUT} "$NEXUS_RESULT_URL"', dispatch={"memoizeSeconds": 600})
    write_manifests(server.folder / "templates", memoized)
    eventually(lambda: "memo" in server.template_names())
    server.finished(first := post(server, "planner", "runs", algorithm="memo").json()["id"])

    later = [
        post(server, caller, "runs", algorithm="memo").json()["id"] for caller in ("planner", "colleague")
    ]

    assert [server.get(run_id)["memoOf"] for run_id in later] == [first, None]


def test_a_server_without_authentication_refuses_other_sites_on_any_address(start_server):
    server = start_server("--host", "0.0.0.0", "--no-auth")

    def status(origin):
        return server.http.post(
            "/api/v1/runs", json={"algorithm": "silent"}, headers={"Origin": origin}
        ).status_code

    assert list(map(status, (server.url, "http://other.example.test", "null"))) == [202, 403, 403]


def test_a_run_that_an_operator_retries_keeps_its_owner_and_that_owners_limits(server):
    server.cancel(run_id := post(server, "holder", "runs", algorithm="hold").json()["id"])

    retry = server.http.post(f"/api/v1/runs/{run_id}/retry").json()["id"]

    token = bearer(server.variables_of(retry)["NEXUS_TOKEN"])
    assert server.http.post("/api/v1/runs", json={"algorithm": "echo"}, headers=token).status_code == 403
    assert f"It is a retry of run {run_id}, asked for by token:admin." in server.messages(retry)
    assert post(server, "holder", f"runs/{retry}/cancel").status_code == 200
