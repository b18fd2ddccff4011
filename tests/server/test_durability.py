import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from tests.support.manifests import template, write_manifests
from tests.support.processes import eventually

pytestmark = pytest.mark.slow


def test_after_kill_9_in_a_burst_every_accepted_run_finishes_and_none_runs_twice(
    database_url, start_server, tmp_path
):
    folder = write_manifests(
        tmp_path / "templates", template("mark", 'echo "$NEXUS_RUN_ID" >> launches; sleep 0.05')
    )
    (folder / "launches").touch()
    server = start_server("--database-url", database_url, "--local-slots", 16)
    accepted = []

    def submit_until_the_server_dies(killed):
        with suppress(httpx2.TransportError):
            while not killed.is_set():
                accepted.append(server.submit("mark"))

    for kills in range(1, 4):
        killed = threading.Event()
        with ThreadPoolExecutor(8) as pool:
            submitters = [pool.submit(submit_until_the_server_dies, killed) for _ in range(8)]
            eventually(lambda: len((folder / "launches").read_text().split()) > 40 * kills)  # noqa: B023
            server.stop(signal.SIGKILL)
            killed.set()
        assert [submitter.exception() for submitter in submitters] == [None] * 8
        server.start()

    eventually(lambda: not server.runs(stage="BUFFERED") and not server.runs(stage="RUNNING"), 300)
    stages = {run["id"]: run["stage"] for run in server.runs()}
    assert {stages.get(run_id) for run_id in accepted} == {"COMPLETED"}
    assert Counter((folder / "launches").read_text().split()) == dict.fromkeys(stages, 1)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_processes_outlive_the_server_and_are_adopted_with_their_exit_codes(start_server, tmp_path, how):
    script = 'while [ ! -e "$NEXUS_RUN_ID" ]; do sleep 0.05; done; rm "$NEXUS_RUN_ID"; exit 3'
    folder = write_manifests(tmp_path / "templates", template("gated", script, fatal=[3]))
    server = start_server("--local-slots", 3)
    meanwhile, afterwards, holding = ids = [server.submit(name) for name in ("gated", "gated", "hold")]
    for run_id in ids:
        server.started(run_id)

    server.stop(how)
    (folder / meanwhile).touch()
    eventually(lambda: not (folder / meanwhile).exists())
    server.start()
    (folder / afterwards).touch()

    assert all("code 3" in server.finished(run_id)["error"]["details"] for run_id in (meanwhile, afterwards))
    server.http.put(server.variables_of(holding)["NEXUS_RESULT_URL"], content=b"the token still works")
    assert server.result(holding) == b"the token still works"


def test_a_stop_answers_those_who_wait_and_exits_cleanly(start_server):
    server = start_server()
    run_id = server.submit("hold")
    server.started(run_id)

    with server.connect() as waiter:
        waiter.sendall(b"GET /api/v1/runs/%s?wait=3600 HTTP/1.1\r\nHost: localhost\r\n\r\n" % run_id.encode())
        server.get(run_id, wait=0.2)
        assert server.stop() == 0
        assert waiter.recv(100).startswith(b"HTTP/1.1 200")


def test_without_its_database_the_server_says_503_and_then_resumes(start_server, postgresql):
    with postgresql.database() as url:
        name = url.rpartition("/")[2]
        server = start_server("--database-url", url)
        server.finished(server.submit("silent"))

        postgresql.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        postgresql.execute(
            f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'"
        )
        refused = server.http.post("/api/v1/runs", json={"algorithm": "silent"})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert (server.http.get("/readyz").status_code, server.http.get("/healthz").status_code) == (503, 200)
        postgresql.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")

        assert server.result(server.submit("echo")) == b"{}"
        assert len(server.runs()) == 2


@pytest.mark.parametrize("storage", ["folder", "s3"])
def test_a_large_payload_and_result_pass_through_the_object_store_in_bounded_memory(
    start_server, request, storage
):
    on_s3 = storage == "s3"
    flags = ["--object-store-url", "s3://nexus/runs"] if on_s3 else []
    server = start_server(*flags, environment=request.getfixturevalue("s3") if on_s3 else {})
    parameters = b'{"rows": [%s0]}' % (b'{"a": [1, "]"]},' * 3_000_000)

    def peak_bytes():
        return (
            int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) << 10
        )

    before = peak_bytes()
    for algorithm in (b"unknown", b"unknown", b"unknown", b"echo"):  # A refused body must not linger either.
        body = b'{"algorithm": "%s", "parameters": %s}' % (algorithm, parameters)
        response = server.http.post("/api/v1/runs", content=body, headers={"Idempotency-Key": "k"})

    assert (server.result(response.json()["id"]) == parameters) is True
    assert peak_bytes() - before < 2.5 * len(parameters)
    assert len(list(server.data.glob("objects/*"))) == (0 if on_s3 else 2)
    assert sum(path.stat().st_size for path in server.data.glob("nexus.db*")) < 5_000_000


def test_a_finished_run_expires_with_its_objects_and_its_output(start_server):
    server = start_server("--retention-days", 3 / 86_400, "--keep-jobs-seconds", 0)
    holding, failed = server.submit("hold"), server.submit("fatal", {"rows": "x" * 50_000})
    server.finished(failed)
    assert (server.data / f"objects/{failed}.payload").exists()

    eventually(lambda: not list(server.data.glob(f"**/{failed}.*")))

    assert [run["id"] for run in server.runs()] == [holding]
