"""COMPLETED means that the work was done, once; and a failure has its own cause."""

import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.manifests import PUT, template, write_manifests
from tests.support.processes import eventually

REPORT = f'echo 1 | {PUT} "$NEXUS_RESULT_URL"'
COUNT = 'echo >> "$NEXUS_RUN_ID.starts"'
MANIFESTS = [
    template("clumsy", f"{COUNT}; {REPORT}; exit 1", retries=3),
    template("flaky", f"{COUNT}; {REPORT}; exit 75", transient=[75]),
    template("token-like", "echo loading; echo xt.load_dataset.failed; exit 1"),
    template("raises", """python3 -c 'print("working"); {}["depot"]'"""),
    template("wordy", """python3 -c 'raise ValueError("X has NaN.\\nSee the guide.")'"""),
    template("colourful", r"printf '\033[31mNo such depot\n\033[0m\n---\n'; exit 3", fatal=[3]),
    template("upstream-style", args=["true", "--request-id=%s"]),
    template("excused", args=["true", "--request-id=%s"], dispatch={"requireResult": False}),
    template("demanding", dispatch={"requireResult": True}),
    template("quoting", args=["true", "loading\nxt.load_dataset.failed"]),
    template("forgetful", dispatch={"memoizeSeconds": 600}),
]


@pytest.fixture(scope="module", autouse=True)
def with_templates(server):
    write_manifests(server.folder / "templates", *MANIFESTS)
    eventually(lambda: {each["metadata"]["name"] for each in MANIFESTS} <= set(server.template_names()))


@pytest.mark.parametrize("algorithm", ["clumsy", "flaky"])
def test_a_run_that_has_reported_is_not_started_again_when_its_process_fails(server, algorithm):
    run_id = server.submit(algorithm)

    eventually(lambda: [each["endedAt"] for each in server.get(run_id)["attempts"]] not in ([], [None]))

    assert server.result(run_id) == b"1\n"
    assert (server.folder / f"templates/{run_id}.starts").read_text() == "\n"


@pytest.mark.slow
def test_nor_is_it_started_again_while_its_worker_is_too_busy_to_mark_its_job(scaled):
    wait = "until [ -e go ]; do sleep 0.05; done"
    write_manifests(scaled.templates, template("clumsy", f"{COUNT}; {wait}; {REPORT}; exit 1", retries=3))
    server, worker = scaled.server(), scaled.worker("--local-shard", "one")
    run_id = server.started(server.submit("clumsy"))["id"]

    with worker.paused():
        (scaled.templates / "go").touch()
        eventually(
            lambda: '"ended": true' in (worker.data / f"local-one/jobs/{run_id}/status.json").read_text()
        )

    assert (server.result(run_id), (scaled.templates / f"{run_id}.starts").read_text()) == (b"1\n", "\n")


def test_a_line_that_looks_like_a_token_once_it_is_encoded_stops_nothing(server):
    odd, ordinary = server.submit("token-like"), server.submit("silent")

    assert server.finished(odd)["error"]["cause"] == "xt.load_dataset.failed"
    assert server.finished(ordinary)["stage"] == "COMPLETED"


def test_such_a_line_is_served_whole_in_a_template_and_logged_whole(server):
    line = "loading\nxt.load_dataset.failed"
    logging = (
        "import structlog, sys; from nexus.logs import configure_logging; configure_logging('info', 'json'); "
        "structlog.get_logger().info('seen', line=sys.argv[1], cause=OSError('redis://:secret@host'))"
    )

    logged = json.loads(subprocess.run([sys.executable, "-c", logging, line], capture_output=True).stderr)

    assert (logged["line"], logged["cause"]) == (line, "OSError('redis://:[redacted]@host')")
    assert server.http.get("/api/v1/templates/quoting").json()["spec"]["args"][1] == line


@pytest.mark.slow
def test_a_loop_that_keeps_failing_shows_in_health_and_metrics(start_server):
    server = start_server()
    with closing(sqlite3.connect(server.data / "nexus.db")) as database:
        database.execute("ALTER TABLE deliveries RENAME TO elsewhere")
        eventually(lambda: server.http.get("/healthz").status_code == 503, 60)

        assert "webhooks" in server.http.get("/healthz").text
        assert server.http.get("/livez").is_success
        assert re.search(r"^nexus_duties_failing [1-9]", server.http.get("/metrics").text, re.MULTILINE)
        database.execute("ALTER TABLE elsewhere RENAME TO deliveries")
    eventually(lambda: server.http.get("/healthz").is_success)


def test_an_exception_is_failed_with_its_own_text_except_in_the_v1_protocol(server):
    run = server.finished(server.submit("raises"))

    assert (run["stage"], run["error"]["cause"]) == ("FAILED", "KeyError: 'depot'")
    assert run["id"] in [each["id"] for each in server.runs(stage="FAILED")]
    v1 = server.http.get(f"/algorithm/v1/results/raises/requests/{run['id']}").json()
    checkpoint = server.http.get(f"/algorithm/v1/metadata/raises/requests/{run['id']}").json()
    expected = (
        "DEADLINE_EXCEEDED",
        "Algorithm exceeded its max allowed run time limit or retry attempt count.",
    )
    assert (v1["status"], v1["runErrorMessage"]) == expected
    assert (checkpoint["lifecycle_stage"], checkpoint["algorithm_failure_cause"]) == expected


def test_the_cause_is_the_last_line_that_says_something(server):
    run = server.finished(server.submit("colourful"))

    assert (run["error"]["cause"], run["errorGist"]) == ("No such depot", "No such depot")
    assert server.finished(server.submit("wordy"))["error"]["cause"] == "ValueError: X has NaN."


def test_exit_code_0_without_a_report_fails_where_a_result_is_required(server):
    ids = [server.submit(name) for name in ("upstream-style", "demanding", "excused")]

    endings = [(run["stage"], run["error"] and run["error"]["kind"]) for run in map(server.finished, ids)]

    assert endings == [("FAILED", "no-result"), ("FAILED", "no-result"), ("COMPLETED", None)]


def test_only_a_reported_result_is_reused(server):
    first = server.finished(server.submit("forgetful"))
    second = server.finished(server.submit("forgetful"))

    assert [(run["stage"], run["memoOf"]) for run in (first, second)] == [("COMPLETED", None)] * 2


def test_nothing_starts_after_a_dry_run(server):
    run = server.finished(server.submit("silent", after=[server.submit("echo", dryRun=True)]))

    assert (run["stage"], "was a dry run" in run["error"]["cause"]) == ("SCHEDULING_FAILED", True)


def test_a_finished_run_is_refused_its_parameters(server):
    run_id = server.submit("hold")
    variables = server.variables_of(run_id)
    server.http.put(variables["NEXUS_RESULT_URL"], content=b"1").raise_for_status()

    assert server.http.get(variables["NEXUS_PAYLOAD_URL"]).status_code == 403
    server.cancel(run_id)


@pytest.mark.parametrize(
    ("overrides", "field"),
    [
        ({"container": {"versiontag": "2"}}, "versiontag"),
        ({"computeResources": {"limits": {"nvidia.com/gpu": "2"}}}, "nvidia.com/gpu"),
        ({"args": ["--fast"]}, "args"),
    ],
)
def test_an_override_that_would_be_ignored_is_refused_except_in_the_v1_protocol(server, overrides, field):
    ours = server.http.post("/api/v1/runs", json={"algorithm": "silent", "customConfiguration": overrides})
    v1 = {"algorithmParameters": {}, "customConfiguration": overrides}

    assert (ours.status_code, f"`{field}` cannot be overridden" in ours.text) == (400, True)
    assert server.http.post("/algorithm/v1/run/silent", json=v1).status_code == 202
