"""No error, log line or finding holds a credential, however it was mistyped."""

import json
from contextlib import closing

import pytest

from nexus.kube.cluster import Cluster, ClusterError
from nexus.redaction import without_credentials
from tests.support.nexus import nexus
from tests.support.processes import free_ports


def kubeconfig_with(control_plane, folder, user=None, **cluster):
    path = control_plane.write_kubeconfig(folder / "kubeconfig")
    document = json.loads(path.read_text())
    document["users"][0]["user"] = user or document["users"][0]["user"]
    document["clusters"][0]["cluster"] |= cluster
    path.write_text(json.dumps(document))
    return closing(Cluster(path))


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_token_file_may_end_with_a_line_break(control_plane, tmp_path, ending):
    (tmp_path / "token").write_text(control_plane.token + ending)

    with kubeconfig_with(control_plane, tmp_path, {"tokenFile": "token"}) as cluster:
        assert cluster.call("GET", "/api/v1/namespaces/nexus")["kind"] == "Namespace"


def test_a_clusters_errors_quote_neither_a_broken_token_nor_a_password(control_plane, tmp_path):
    (port,) = free_ports(1)
    for user, fields, cause in [
        ({"token": "hunter2\nhunter2"}, {}, "more than one line"),
        (None, {"server": f"https://me:hunter2@127.0.0.1:{port}"}, "no answer from"),
    ]:
        with (
            kubeconfig_with(control_plane, tmp_path, user, **fields) as cluster,
            pytest.raises(ClusterError, match=cause) as raised,
        ):
            cluster.call("GET", "/version")
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--database-url", "postgresql://me:swordfish@hunter2@127.0.0.1:1/nexus", "write %40"),
        ("--database-url", "postgresql://me:swordfish@hunter2/x@127.0.0.1:1/nexus", "write %40"),
        ("--database-url", "postgresql://me:swordfish@hunter2?x@127.0.0.1:1/nexus", "write %40"),
        ("--database-url", "postgresql://127.0.0.1:1/nexus?password=swordfish@hunter2", "write %40"),
        (
            "--database-url",
            "postgresql://me@corp:swordfish%40hunter2@127.0.0.1:1/nexus",
            "Connection refused",
        ),
        ("--redis-url", "redis://:swordfish[hunter2]@127.0.0.1:1", "percent sign"),
        ("--redis-url", "redis://:swordfish@hunter2@127.0.0.1:1", "FAIL  redis"),
        ("--object-store-url", "s3://swordfish:hunter2/x@bucket", "AWS_SECRET_ACCESS_KEY"),
        ("--config", "database-url: postgresql://me:hunter2@db: x", "line 1"),
        ("--config", "database-url:postgresql://me:hunter2: x", "no setting 'database_url'"),
    ],
)
def test_a_mistyped_setting_is_explained_without_its_password(tmp_path, flag, value, cause):
    if flag == "--config":
        (tmp_path / "nexus.yaml").write_text(value)
        value = tmp_path / "nexus.yaml"

    done = nexus("doctor", "--templates", tmp_path, flag, value, cwd=tmp_path)

    said = done.stdout + done.stderr
    assert [words for words in (cause, "swordfish", "hunter2", "Traceback") if words in said] == [cause], said


def test_the_command_does_not_repeat_the_password_in_a_servers_address():
    done = nexus("shards", "--url", "http://me:hunter2@127.0.0.1:1")

    assert ("Cannot reach" in done.stderr, "hunter2" in done.stderr) == (True, False)


@pytest.mark.parametrize(
    "text",
    [
        "redis://:a/hunter2@cache",
        "postgresql://me@corp:hunter2@db",
        "https://bucket.test/a?X-Amz-Security-Token=hunter2&X-Amz-Signature=hunter2",
        "https://hook.test/a?access_token=hunter2",
        "Invalid header value b'Bearer hunter2hunter2hunter2\\n'",
    ],
)
def test_what_a_library_quotes_is_blanked(text):
    assert "hunter2" not in without_credentials(text)
