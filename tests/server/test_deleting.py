import json
import re

import pytest

from nexus.client import Client, Refused
from nexus.settings import Settings
from tests.support.nexus import nexus
from tests.support.processes import eventually

LARGE = {"text": "x" * 100_000}


def is_stored(server, run_id):
    return server.http.get(f"/api/v1/runs/{run_id}").status_code != 404


def object_bytes(server):
    return float(re.search(r'nexus_stored_bytes{store="objects"} (\S+)', server.http.get("/metrics").text)[1])


def test_by_default_no_run_expires():
    assert Settings.load({}, None).retention_seconds == float("inf")


def test_a_sweep_that_has_just_finished_goes_with_its_objects_and_frees_its_space(database_url, start_server):
    server = start_server("--database-url", database_url)
    sweep, ids = server.sweep("echo", [LARGE] * 2)
    other = server.submit("silent")
    for run_id in (*ids, other):
        server.finished(run_id)
    eventually(lambda: object_bytes(server) == 4 * len(json.dumps(LARGE, separators=",:")))
    findings = json.loads(
        nexus("doctor", "--json", "--data", server.data, "--database-url", database_url).stdout
    )
    assert "objects 390.7 KiB. Runs are kept until `nexus delete`" in str(findings)

    assert f"The last is {sweep}" in server.cli("delete", "--sweep", "last").stderr
    done = server.cli("delete", "--sweep", sweep)

    assert (done.returncode, done.stdout) == (0, "Runs deleted: 2.\n")
    assert [run["id"] for run in server.runs()] == [other]
    assert server.http.get(f"/api/v1/sweeps/{sweep}").status_code == 404
    eventually(lambda: not list((server.data / "objects").iterdir()) and object_bytes(server) == 0)


def test_a_run_stays_while_it_is_unfinished_or_another_needs_it(server):
    first = server.submit("silent", tag="chain")
    second = server.submit("silent", tag="chain", after=[first])
    last = server.submit("hold", tag="chain", after=[second])
    server.started(last)

    refused = server.cli("delete", "--tag", "chain")
    server.cancel(last)
    alone = server.cli("delete", first)

    assert (refused.returncode, "is still RUNNING. Cancel it first" in refused.stderr) == (2, True)
    assert f"is needed by run {second}, which comes after it" in alone.stderr
    assert all(is_stored(server, run_id) for run_id in (first, second, last))
    assert server.cli("delete", "--tag", "chain").stdout == "Runs deleted: 3.\n"


def test_a_run_whose_retry_is_deleted_is_the_latest_of_its_row_again(server):
    with Client(server.url) as client:
        sweep = client.map("fatal", [{}])
        first = sweep[0].wait().id
        (retry,) = sweep.retry()
        retry.wait()
        with pytest.raises(Refused, match="is not held"):
            retry.release()

        retry.delete()

        assert [run["id"] for run in server.runs(sweep=sweep.id, latest=True)] == [first]
        sweep.delete()
    assert not is_stored(server, first)


def test_failed_rows_are_not_deleted_from_under_a_sweep_that_would_then_look_successful(server):
    sweep, (first, second) = server.sweep("hold", [{}, {}])
    server.cancel(first)

    for selection in ([first], ["--sweep", sweep, "--status", "cancelled"]):
        refused = server.cli("delete", *selection)
        assert (refused.returncode > 0, "would look successful" in refused.stderr) == (True, True)
    assert is_stored(server, first)
    server.cancel(second)
    assert server.cli("delete", first).stdout == "Runs deleted: 1.\n"
    assert server.cli("delete", "--sweep", sweep).stdout == "Runs deleted: 1.\n"


def test_only_its_submitter_or_an_operator_deletes_a_run(start_server):
    server = start_server("--auth")
    tokens = {role: server.new_token(role, "--role", role) for role in ("viewer", "submitter", "operator")}
    server.sign_in()
    run_id = server.submit("silent", dryRun=True)

    codes = [server.cli("delete", run_id, "--token", token).returncode for token in tokens.values()]

    assert (codes, is_stored(server, run_id)) == ([2, 2, 0], False)
