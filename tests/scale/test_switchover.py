"""PostgreSQL as it is run in production: with a standby, read-only at times, or behind a pooler."""

import json
from contextlib import closing

import pytest

from nexus.settings import Settings
from nexus.store.database import Database
from nexus.store.migrate import revision_of
from nexus.workers.celery import notifier
from tests.server.conftest import start_server  # noqa: F401
from tests.support import servers
from tests.support.nexus import nexus
from tests.support.processes import eventually

pytestmark = pytest.mark.slow


def accepted(server):
    reply = server.http.post("/api/v1/runs", json={"algorithm": "silent"})
    assert reply.status_code in (202, 503), reply.text
    return reply.json().get("id")


def test_runs_go_on_after_a_switchover_that_leaves_the_old_primary_as_a_standby(start_server):  # noqa: F811
    with servers.postgresql() as first, servers.postgresql(primary=first) as second:
        url = f"postgresql://nexus@127.0.0.1:{first.port},127.0.0.1:{second.port}/postgres"
        server = start_server("--database-url", url)
        before = server.started(server.submit("hold"))["id"]

        with server.paused():  # So that it finds the standby up again when it reconnects.
            first.stop()
            second.execute("SELECT pg_promote()")
            first.follow(second)
            first.start()

        assert server.finished(eventually(lambda: accepted(server)))["stage"] == "COMPLETED"
        assert server.cancel(before)["stage"] == "CANCELLED"
        assert (server.http.get("/readyz").is_success, "Traceback" in server.log) == (True, False)
        server.stop()


def test_a_database_that_turns_read_only_shows_in_every_probe_until_it_is_mended(start_server):  # noqa: F811
    with servers.postgresql() as postgresql:
        server = start_server("--database-url", postgresql.url())

        def set_read_only(value):
            postgresql.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            postgresql.execute("SELECT pg_reload_conf()")

        set_read_only("on")
        eventually(lambda: server.http.get("/readyz").status_code == 503)

        assert "nexus_database_up 0" in server.http.get("/metrics").text
        doctor = nexus("doctor", "--json", "--data", server.data, "--database-url", postgresql.url())
        assert (doctor.returncode, "read-only" in str(json.loads(doctor.stdout))) == (1, True)
        set_read_only("off")
        assert server.finished(eventually(lambda: accepted(server)))["stage"] == "COMPLETED"
        server.stop()


def test_a_pooler_works_in_session_mode_and_is_refused_in_transaction_mode(postgresql, tmp_path):
    with servers.pgbouncer(postgresql, "session") as url, closing(Database(url)) as database:
        assert revision_of(database) is None
    with servers.pgbouncer(postgresql, "transaction") as url:
        for command in (["serve", "--templates", tmp_path], ["doctor"], ["migrate"]):
            done = nexus(*command, "--database-url", url, "--data", tmp_path / "data")

            assert (done.returncode > 0, "in transaction mode" in done.stdout + done.stderr) == (True, True)


def test_redis_is_checked_for_its_age_and_takes_celerys_spelling(redis, monkeypatch):
    url = Settings(redis_url="rediss://127.0.0.1:1/0?ssl_cert_reqs=CERT_REQUIRED").redis_url
    assert "refused" in notifier.problem_with(url)

    assert notifier.problem_with(redis.url) is None
    monkeypatch.setattr(notifier, "MIN_VERSION", 99)
    assert "needs Redis 99 or later" in notifier.problem_with(redis.url)
