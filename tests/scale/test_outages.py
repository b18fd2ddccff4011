import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx2
import pytest

from tests.support import servers
from tests.support.disks import fill, small_disk
from tests.support.installation import Installation
from tests.support.nexus import Server
from tests.support.processes import eventually
from tests.support.proxy import Proxy


def submit(server, size=0):
    """A caller who has no answer within seconds gives up."""
    body = {"algorithm": "silent", "parameters": {"padding": os.urandom(size).hex()}}
    return server.http.post("/api/v1/runs", json=body, timeout=20)


def test_every_run_finishes_while_redis_is_down_restarted_flushed_and_frozen(scaled, redis, launches):
    redis.crash()
    server, worker = scaled.server(), scaled.worker("--local-shard", "one", "--report-grace-seconds", 0)
    accepted = []

    def run_some():
        accepted.extend(ids := [server.submit("mark") for _ in range(5)])
        assert [server.finished(run_id)["stage"] for run_id in ids] == ["COMPLETED"] * 5

    run_some()
    assert (worker.health["hearsNudges"], worker.http.get("/readyz").status_code) == (False, 200)
    for _ in range(3):
        redis.start()
        accepted += [server.submit("mark") for _ in range(5)]
        redis.crash()
    redis.start()
    eventually(lambda: worker.health["hearsNudges"], 60)
    redis.call("FLUSHALL")
    run_some()
    redis.process.send_signal(signal.SIGSTOP)
    run_some()
    eventually(lambda: not worker.health["hearsNudges"])
    redis.process.send_signal(signal.SIGCONT)

    eventually(lambda: worker.health["hearsNudges"] and redis.call("PUBSUB", "CHANNELS"), 60)
    assert launches() == sorted(accepted)


def test_a_worker_whose_connections_to_redis_die_silently_says_so_and_recovers(scaled, redis):
    with closing(Proxy(redis.port)) as proxy:
        server = scaled.server()
        worker = scaled.worker("--local-shard", "one", "--redis-url", f"redis://127.0.0.1:{proxy.port}")
        eventually(lambda: worker.health["hearsNudges"])

        proxy.flowing.clear()
        eventually(lambda: not worker.health["hearsNudges"])
        assert server.result(server.submit("echo")) == b"{}"
        proxy.strand()

        eventually(lambda: worker.health["hearsNudges"], 60)


def test_without_postgresql_callers_get_503_and_all_resumes_when_it_is_back(redis, tmp_path, launches):
    with servers.postgresql() as postgresql, Installation(tmp_path, postgresql.url(), redis.url) as scaled:
        server, worker = scaled.server(), scaled.worker("--local-shard", "one", "--local-slots", 2)
        holding = server.submit("hold")
        server.started(holding)
        before = [server.submit("mark") for _ in range(20)]

        postgresql.crash()
        with ThreadPoolExecutor(20) as pool:
            assert {reply.status_code for reply in pool.map(submit, [server] * 20)} == {503}
        eventually(lambda: worker.http.get("/readyz").status_code == 503, 40)
        assert worker.http.get("/healthz").status_code == 200
        postgresql.start()

        assert {server.finished(run_id)["stage"] for run_id in before} == {"COMPLETED"}
        assert (server.result(server.submit("echo")), server.get(holding)["stage"]) == (b"{}", "RUNNING")
        assert (launches(), len(server.runs())) == (sorted(before), 22)
        eventually(lambda: worker.http.get("/readyz").is_success)


def test_with_postgresql_frozen_callers_get_503_and_a_key_settles_the_doubt(postgresql, tmp_path, templates):
    with postgresql.database() as url, closing(Proxy(postgresql.port)) as proxy:
        through_proxy = url.replace(f":{postgresql.port}/", f":{proxy.port}/")
        with Server(tmp_path, "--templates", templates, "--database-url", through_proxy) as server:
            server.finished(server.submit("silent"))
            server.http.headers["Idempotency-Key"] = "in doubt"

            proxy.flowing.clear()
            assert submit(server).status_code == 503
            proxy.flowing.set()

            assert server.finished(submit(server).json()["id"])["stage"] == "COMPLETED"
            assert len(server.runs()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_with_the_databases_disk_full_no_202_is_false_and_all_resumes_with_space(
    database, tmp_path, templates
):
    with ExitStack() as stack:
        if database == "sqlite":
            disk = stack.enter_context(small_disk(tmp_path / "disk"))
            url = f"sqlite:///{disk}/nexus.db"
        else:
            postgresql = stack.enter_context(servers.postgresql())
            disk = stack.enter_context(small_disk(postgresql.folder / "disk"))
            os.chown(disk, postgresql.folder.stat().st_uid, -1)
            postgresql.execute(f"CREATE TABLESPACE small LOCATION '{disk}'")
            postgresql.execute("CREATE DATABASE nexus TABLESPACE small")
            url = postgresql.url("nexus")
        server = stack.enter_context(Server(tmp_path, "--templates", templates, "--database-url", url))
        accepted = [server.submit("silent")]

        fill(disk / "ballast")
        while (reply := submit(server, size=15_000)).status_code == 202:
            accepted.append(reply.json()["id"])
        assert (reply.status_code, reply.headers["retry-after"]) == (httpx2.codes.SERVICE_UNAVAILABLE, "1")
        (disk / "ballast").unlink()

        accepted.append(submit(server, size=15_000).json()["id"])
        assert {server.finished(run_id)["stage"] for run_id in accepted} == {"COMPLETED"}
        assert (len(server.runs()), "Traceback" in server.log) == (len(accepted), False)
