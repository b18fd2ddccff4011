import json

import pytest

from tests.support.manifests import UPSTREAM_STYLE, template, write_manifests
from tests.support.nexus import nexus
from tests.support.processes import free_ports

pytestmark = pytest.mark.slow


def test_submit_merges_a_file_with_flags_and_prints_only_the_result(server, tmp_path):
    file = tmp_path / "parameters.json"
    file.write_text('{"keep": 1.10, "n": 0}', encoding="utf-16")
    flags = ["n=12345678901234567890123", "code=007", "text=a=b", 'quoted="5"', "list=[1]", "empty="]

    done = server.cli("submit", "echo", "--file", file, *(f"-p{flag}" for flag in flags), "--wait")

    expected = '{"keep":1.10,"n":12345678901234567890123,"code":"007","text":"a=b",'
    expected += '"quoted":"5","list":[1],"empty":""}'
    assert (done.returncode, done.stdout) == (0, expected)


@pytest.mark.parametrize(
    ("algorithm", "code", "remark"),
    [
        ("silent", 0, "no result"),
        ("fatal", 1, "it broke"),
        ("unlaunchable", 3, "not found"),
        ("overdue", 4, "deadline"),
    ],
)
def test_the_exit_code_tells_the_outcome(server, algorithm, code, remark):
    done = server.cli("submit", algorithm, "--wait")

    assert (done.returncode, done.stdout) == (code, "")
    assert remark in done.stderr


def test_a_run_can_be_shown_listed_and_cancelled(server):
    tag = "cli \x1b[2J"
    run_id = server.cli("submit", "hold", "--tag", tag, "--idempotency-key", "cli").stdout.strip()
    server.started(run_id)

    shown, listed = (
        server.cli("get", run_id).stdout,
        server.cli("list", "--tag", tag, "--stage", "running").stdout,
    )
    assert "Running on shard local" in shown
    assert listed.splitlines()[1].startswith(run_id)
    assert "\x1b" not in shown + listed
    assert server.cli("cancel", run_id, "--reason", "enough").stdout == f"{run_id} is CANCELLED.\n"
    assert "enough" in json.loads(server.cli("get", run_id, "--json").stdout)["error"]["details"]
    assert [run["id"] for run in json.loads(server.cli("list", "--tag", tag, "--json").stdout)] == [run_id]
    assert server.cli("submit", "hold", "--tag", tag, "--idempotency-key", "cli", "--wait").returncode == 5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["submit", "ecko"], "Did you mean 'echo'"),
        (["submit", "echo", "-p", "novalue"], "key=value"),
        (["submit", "echo", "--file", "absent.json"], "absent.json"),
        (["submit", "echo", "--file", UPSTREAM_STYLE], "line 1 column 1"),
        (["get", "x"], "no run x"),
        (["get", "."], "not a run's id"),
        (["cancel", ""], "not a run's id"),
        (["submit", "echo", "--idempotency-key", "kø"], "ASCII"),
        (["list", "--url", "127.0.0.1:{unused}"], "Is `nexus serve` running"),
    ],
)
def test_a_client_error_is_one_line(server, arguments, cause):
    done = server.cli(*(str(word).format(unused=free_ports(1)[0]) for word in arguments))

    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--templates", ".", "--auth", "--no-auth"], "contradicts"),
        (["--templates", ".", "--oidc-issuer", "https://id.example.test"], "--oidc-audience"),
        (["--templates", ".", "--oidc-issuer", "http://id.example.test"], "https://HOST"),
        (["--templates", ".", "--oidc-roles", "{a: {role: viewer, queues: []}}"], "length >= 1"),
        (["--templates", ".", "--oidc-roles", "{admins: root}"], "viewer, submitter, operator"),
        (["--templates", ".", "--oidc-roles", "{a: {role: viewer, algorithm: [x]}}"], "unknown field"),
        ([], "Give --templates"),
        (["--templates", "absent"], "--templates (NEXUS_TEMPLATES)"),
        (["--templates", ".", "--public-url", "nexus:8080"], "http://HOST:PORT"),
        (["--templates", ".", "--database-url", "mysql://u:hunter2@h/d"], "neither PostgreSQL nor"),
        (["--templates", ".", "--database-url", "postgresql://u:hunter2@127.0.0.1:{unused}/d"], "refused"),
        (["--templates", ".", "--object-store-url", "ftp://x"], "s3://"),
    ],
)
def test_a_bad_setting_stops_the_start_and_names_the_fix(tmp_path, flags, cause):
    done = nexus(
        "serve",
        "--port",
        0,
        *(flag.replace("{unused}", str(free_ports(1)[0])) for flag in flags),
        cwd=tmp_path,
    )

    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert "hunter2" not in done.stderr


def test_two_servers_cannot_share_a_database(database_url, start_server, tmp_path):
    first = start_server("--database-url", database_url)
    run_id = first.submit("hold")
    first.started(run_id)

    second = nexus("serve", "--templates", ".", "--port", 0, "--database-url", database_url, cwd=tmp_path)

    assert (second.returncode, "needs a database to itself" in second.stderr) == (2, True)
    assert first.get(run_id)["reason"] == "Running on shard local."


def test_two_servers_cannot_share_a_port_or_a_data_folder(server, tmp_path):
    same_data = nexus("serve", "--templates", ".", "--port", 0, "--data", server.data, cwd=tmp_path)
    same_port = nexus("serve", "--templates", ".", "--port", server.port, cwd=tmp_path)

    assert "Another process is using" in same_data.stderr
    assert "Cannot listen" in same_port.stderr


def test_validate_reports_file_field_and_reason(tmp_path):
    write_manifests(tmp_path, template("good"), template("bad", computeResources={"cpuLimit": "x"}))

    broken, good = nexus("validate", tmp_path), nexus("validate", UPSTREAM_STYLE, "--json")

    assert broken.returncode == 1
    assert (
        "bad.NexusAlgorithmTemplate.yaml: spec.computeResources.cpuLimit: 'x' is not a quantity"
        in broken.stdout
    )
    assert (good.returncode, json.loads(good.stdout)["templates"]) == (0, ["new-form", "old-form"])
