"""Combinations that would lose runs or break their links are refused, with the fix."""

import secrets
import shutil
import signal
import ssl

import pytest

from nexus.workers.celery.app import make_app
from tests.support.nexus import nexus
from tests.support.processes import eventually

NOBODY = "redis://127.0.0.1:1"


def refusal(tmp_path, command, *flags):
    done = nexus(
        command, "--port", 0, "--templates", tmp_path / "templates", "--data", tmp_path / "data", *flags
    )
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    return done.stderr


def keys(path, *lines):
    path.write_text("\n".join(lines))
    return ["--signing-keys", path]


@pytest.mark.parametrize(
    ("command", "flags", "fix"),
    [
        ("serve", ["--redis-url", NOBODY], "Give --database-url postgresql://"),
        ("worker", ["--redis-url", NOBODY], "Give --database-url postgresql://"),
        ("worker", [], "needs --redis-url"),
        ("worker", ["--redis-url", "redis://:hunter2@host:port"], "must look like redis://"),
    ],
)
def test_a_process_without_the_shared_services_is_refused(tmp_path, command, flags, fix):
    said = refusal(tmp_path, command, *flags)

    assert (fix in said, "hunter2" in said) == (True, False), said


def test_an_unmigrated_database_is_refused_until_it_is_migrated(postgresql, redis, tmp_path):
    with postgresql.database() as url:
        for command in ("serve", "worker"):
            assert "Run `nexus migrate`" in refusal(
                tmp_path, command, "--database-url", url, "--redis-url", redis.url
            )


def test_a_process_that_clashes_with_a_running_one_is_refused(scaled, tmp_path):
    server = scaled.server()
    scaled.worker("--local-shard", "one")
    same_keys = ["--signing-keys", server.data / "signing-keys"]
    other_keys = keys(tmp_path / "other-keys", secrets.token_hex(32))

    assert "same --signing-keys" in refusal(tmp_path, "worker", *scaled.flags, *other_keys)
    assert "same --object-store-url" in refusal(
        tmp_path, "serve", *scaled.flags, *same_keys, "--data", tmp_path / "own"
    )
    assert "another --local-shard" in refusal(tmp_path, "worker", *scaled.flags, "--local-shard", "one")
    assert "same --namespace" in refusal(tmp_path, "worker", *scaled.flags, "--namespace", "other")
    assert "database to itself" in refusal(tmp_path, "serve", "--database-url", scaled.database_url)
    assert server.result(server.submit("echo")) == b"{}"


def test_hosts_with_their_own_folders_share_a_bucket_and_can_rotate_keys(scaled, s3, tmp_path):
    old, new = secrets.token_hex(32), secrets.token_hex(32)

    def host(name, *lines):
        shared = ["--object-store-url", f"s3://nexus/{old}", *keys(tmp_path / f"{name}.keys", *lines)]
        return [*shared, "--data", tmp_path / name]

    server = scaled.server(*host("a", old, new), environment=s3)
    scaled.worker(*host("b", new, old), "--local-shard", "one", environment=s3)
    parameters = {"rows": "x" * 100_000}

    assert len(server.result(server.submit("echo", parameters))) > 100_000
    elsewhere = nexus("worker", *scaled.flags, *host("c", old, new), "--local-shard", "one", environment=s3)
    assert "both have a shard 'one'" in elsewhere.stderr


def test_a_copy_of_the_data_folder_does_not_pass_for_the_same_one(scaled, tmp_path):
    server = scaled.server()
    shutil.copytree(server.data, tmp_path / "copy")

    assert "same --object-store-url" in refusal(
        tmp_path, "worker", *scaled.flags, "--data", tmp_path / "copy"
    )
    assert server.process.poll() is None


@pytest.mark.parametrize("ending", [":99999", ":1/0?foo=1"])
def test_a_redis_url_that_cannot_work_is_refused(scaled, tmp_path, ending):
    flags = [*scaled.flags, "--redis-url", f"redis://127.0.0.1{ending}"]

    assert "--redis-url is not usable" in refusal(tmp_path, "worker", *flags)


def test_celery_checks_the_certificate_of_a_secure_redis():
    with make_app("rediss://127.0.0.1:1/0") as app, app.connection_for_write() as connection:
        assert connection.ssl["ssl_cert_reqs"] == ssl.CERT_REQUIRED


def test_a_process_that_stalled_while_a_clashing_one_started_stops(scaled, tmp_path):
    stalled = scaled.worker()
    with stalled.paused():
        successor = scaled.worker(*keys(tmp_path / "other-keys", secrets.token_hex(32)))

    assert eventually(stalled.process.poll) == 2
    assert "different signing keys" in stalled.log
    assert successor.stop(signal.SIGINT) == 0
