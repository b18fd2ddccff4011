"""Data that a release has written opens whole, and its runs carry on."""

import json
import signal
import time
from datetime import UTC, datetime

import pytest

from tests.server.test_backup import GATED, LARGE, ROWS, succeeding
from tests.support.manifests import queue, template, write_manifests
from tests.support.nexus import Server, bearer, nexus
from tests.support.processes import eventually
from tests.support.releases import RELEASES, program_of

pytestmark = pytest.mark.slow

# The release of schema 0006 stored this line damaged, and then could end no more runs.
TOKEN_LIKE = template("token-like", "echo loading; echo xt.load_dataset.failed; exit 1")
LINKS = ("payloadUri", "resultUri", "reason")


def as_stored(run, fields):
    """A later release may add fields, to a run and to its attempts."""
    attempts = [{name: each[name] for name in fields["attempts"][0]} for each in run["attempts"]]
    return {name: run[name] for name in fields if name not in LINKS} | {"attempts": attempts}


@pytest.mark.parametrize("schema", RELEASES)
def test_what_a_release_wrote_opens_whole_and_carries_on(schema, database_url, start_server, tmp_path):
    templates = write_manifests(tmp_path / "templates", GATED, TOKEN_LIKE, queue("paused"))
    flags, storage = ["--local-slots", 2, "--auth"], ["--database-url", database_url]
    released = program_of(RELEASES[schema])
    old = start_server(*flags, *storage, program=released)
    token = succeeding(
        "token", "create", "admin", "--role", "operator", "--data", old.data, *storage, program=released
    )
    old.http.headers.update(bearer(token.strip()))
    assert f"schema {schema}" in nexus("migrate", *storage, program=released).stdout

    large, failed = old.submit("echo", LARGE, tag="large"), old.submit("fatal")
    assert old.logs(old.finished(failed)["id"]) == "it broke\n"
    eventually(lambda: old.get(large)["attempts"][0]["endedAt"])
    finished = [
        old.finished(large),
        old.get(failed),
        old.cancel(old.submit("echo", after=[old.submit("silent")])),
    ]
    eventually(lambda: not old.runs(stage="BUFFERED") and not old.runs(stage="RUNNING"))
    damaged = old.submit("token-like")
    old.reason_mentions(damaged, "Its Job is over")
    sweep, rows = old.sweep("gated", ROWS, maxParallel=3)
    for run_id in rows[:2]:
        old.started(run_id)
    old.http.post("/api/v1/queues/paused/pause").raise_for_status()
    soon = datetime.fromtimestamp(time.time() + 3, UTC).isoformat()
    later = [
        old.submit("echo", LARGE, **held)
        for held in ({"after": rows}, {"notBefore": soon}, {"queue": "paused"})
    ]
    repeatable = {"json": {"algorithm": "silent"}, "headers": {"Idempotency-Key": "once"}}
    keyed = old.http.post("/api/v1/runs", **repeatable).json()["id"]
    old.stop(signal.SIGKILL)

    succeeding("backup", tmp_path / "backup", "--data", old.data, *storage)
    with Server(tmp_path, "--templates", templates, *flags, *storage, port=old.port, name="new") as server:
        server.http.headers.update(old.http.headers)
        assert [as_stored(server.get(run["id"]), run) for run in finished] == [
            as_stored(run, run) for run in finished
        ]
        assert (server.http.get(finished[0]["resultUri"]).json(), server.logs(failed)) == (
            LARGE,
            "it broke\n",
        )
        used = server.http.get("/api/v1/usage", params={"by": "algorithm"}).json()["items"]
        assert "gated" in [each["algorithm"] for each in used if each["podHours"] > 0]
        assert server.finished(damaged)["error"]["kind"] == "retries-used-up"
        assert server.http.post("/api/v1/runs", **repeatable).json()["id"] == keyed
        server.reason_mentions(later[2], "paused")
        server.http.post("/api/v1/queues/paused/resume").raise_for_status()
        (templates / "gate").touch()

        assert [json.loads(server.result(run_id)) for run_id in (*rows, *later)] == [
            *ROWS,
            LARGE,
            LARGE,
            LARGE,
        ]
        assert sorted((templates / "starts").read_text().split()) == sorted(rows)
        assert server.http.get(f"/api/v1/sweeps/{sweep}").json()["stages"] == {"COMPLETED": len(ROWS)}
        assert "Traceback" not in server.log
    assert "Restored 14 runs" in succeeding("restore", tmp_path / "backup", "--data", tmp_path / "elsewhere")
