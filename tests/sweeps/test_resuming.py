"""The same command resumes an unfinished sweep, and never passes a finished one off as new."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.manifests import template, write_manifests
from tests.support.processes import eventually

ROWS = '{"n": 1}\n{"n": 3}\n'


def define(server, name, version="1", **spec):
    container = {"registry": "localhost", "image": "busybox", "versionTag": version}
    write_manifests(server.folder / "templates", template(name, container=container, **spec))
    eventually(lambda: f'"versionTag":"{version}"' in server.http.get(f"/api/v1/templates/{name}").text)


def start(server, key, **fields):
    body = {"algorithm": "silent", "resumeKey": key, "resume": "unchanged", "rows": 2} | fields
    return server.http.post("/api/v1/sweeps", json=body).raise_for_status().json()["id"]


def finish_row(server, sweep, row):
    batch = {"runs": [{"algorithm": "silent", "dryRun": True}], "sweep": sweep, "firstRow": row}
    server.http.post("/api/v1/runs/batch", json=batch).raise_for_status()


def test_after_a_finished_sweep_the_same_command_computes_again_even_if_a_row_failed(server, tag):
    command = ["submit", "square", "--each", "-", "--tag", tag, "--wait"]

    first, again = server.cli(*command, input=ROWS), server.cli(*command, "--resume", input=ROWS)

    rows = list(map(json.loads, (first.stdout + again.stdout).splitlines()))
    assert [row["stage"] for row in rows] == ["COMPLETED", "FAILED"] * 2
    assert len({row["id"] for row in rows}) == 4


@pytest.mark.parametrize("changed", ["its template", "model.sh"])
def test_a_change_under_an_unfinished_sweep_asks_whether_to_resume_it(server, tag, changed):
    script = server.folder / "templates/model.sh"
    script.write_text("exit 0")
    define(server, "model", command="sh model.sh")

    def submit(*flags):
        return server.cli(
            "submit", "model", "--each", "-", "--tag", tag, "--not-before", "1h", *flags, input=ROWS
        )

    first = submit().stdout
    assert submit().stdout == first

    define(server, "model", "2", command="sh model.sh") if changed == "its template" else script.write_text(
        "true"
    )
    asked = submit()

    assert (asked.returncode, asked.stdout, len(server.runs(tag=tag))) == (2, "", 2)
    assert f"{changed} has changed since it began. Add --resume" in asked.stderr
    assert submit("--resume").stdout == first
    assert first != submit("--new").stdout == submit().stdout
    assert len(server.runs(tag=tag)) == 4


def test_a_sweep_with_missing_rows_is_unfinished_and_requests_that_race_share_its_successor(server, tag):
    sweep = start(server, tag)
    finish_row(server, sweep, 1)
    assert start(server, tag) == sweep
    finish_row(server, sweep, 2)

    with ThreadPoolExecutor(8) as pool:
        successors = set(pool.map(lambda _: start(server, tag), range(8)))

    assert len(successors - {sweep}) == len(successors) == 1


def test_a_finished_sweep_is_not_resumed_after_some_of_its_rows_were_deleted(server, tag):
    sweep = start(server, tag)
    for row in (1, 2):
        finish_row(server, sweep, row)

    assert server.cli("delete", server.runs(sweep=sweep)[0]["id"]).stdout == "Runs deleted: 1.\n"
    summary = server.http.get(f"/api/v1/sweeps/{sweep}").json()
    assert (summary["rows"], summary["finished"], start(server, tag) != sweep) == (1, 1, True)


def test_last_names_the_sweep_that_was_last_started_or_resumed_in_each_command(server, tag):
    command = ["submit", "square", "--each", "-", "--tag", tag, "--not-before", "1h"]
    sweep = server.cli(*command, input=ROWS).stdout.strip()
    other = start(server, tag)
    assert server.http.get("/api/v1/sweeps/last").json()["id"] == other
    server.cli(*command, input=ROWS)

    assert f"Sweep {sweep} of square" in server.cli("sweeps", "last").stdout
    assert server.cli("cancel", "--sweep", "last").stdout == "Runs cancelled: 2.\n"
    retries = server.cli("retry", "--sweep", "last").stdout.split()
    exported = server.cli("results", "--sweep", "last").stdout.splitlines()
    assert [json.loads(line)["id"] for line in exported] == retries
    listed = json.loads(server.cli("list", "--sweep", "last", "--json").stdout)
    assert [run["sweep"] for run in listed] == [sweep] * 4
