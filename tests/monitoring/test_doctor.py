import json

import pytest

from tests.support.cluster.namespace import Namespace
from tests.support.manifests import template, workgroup, write_manifests
from tests.support.nexus import Server, nexus
from tests.support.processes import eventually, free_ports

pytestmark = pytest.mark.slow


def doctor(*flags, **options):
    """What is not well, by check."""
    done = nexus("doctor", "--json", *flags, **options)
    findings = [each for each in json.loads(done.stdout) if each["grade"] != "ok"]
    assert done.returncode == any(each["grade"] == "failure" for each in findings), done.stderr
    assert all(each["fix"] for each in findings)
    assert "hunter2" not in done.stdout + done.stderr
    faults = {}
    for each in findings:
        faults[each["check"]] = faults.get(each["check"], "") + "{grade}: {detail} {fix} ".format(**each)
    return faults


def assert_faults(faults, **expected):
    for check, words in expected.items():
        assert words in faults.get(check.replace("_", " "), ""), faults


def test_a_working_server_is_well_and_the_check_leaves_nothing_behind(start_server, tmp_path):
    server = start_server()
    flags = ["--data", server.data, "--templates", tmp_path / "templates"]

    assert doctor(*flags) == {}
    assert "ok    database: sqlite" in nexus("doctor", *flags).stdout
    assert list(server.data.glob("objects/*")) + list(server.data.glob("objects/.*")) == []


def test_the_doctor_and_the_server_warn_of_a_mistyped_variable(start_server, tmp_path):
    mistyped = {"NEXUS_DATABSE_URL": "postgresql://nexus:hunter2@127.0.0.1:1/nexus"}
    server = start_server(environment=mistyped)

    faults = doctor("--data", server.data, "--templates", tmp_path / "templates", environment=mistyped)

    assert list(faults) == ["settings"]
    for text in (faults["settings"], server.log):
        assert "NEXUS_DATABSE_URL is not a setting" in text
        assert "hunter2" not in text


def test_before_the_first_start_nothing_fails_and_nothing_is_made(tmp_path):
    templates = write_manifests(tmp_path / "templates", template("a"))

    assert "failure" not in str(doctor("--templates", templates, cwd=tmp_path))
    assert list(tmp_path.iterdir()) == [templates]


def test_each_service_that_is_down_is_named_with_its_fix(tmp_path, s3):
    (unused,) = free_ports(1)
    templates = write_manifests(tmp_path / "templates", template("a", command=" "), workgroup("far", "mars"))
    flags = f"""--database-url postgresql://nexus:hunter2@127.0.0.1:{unused}/a --object-store-url s3://absent/a
        --redis-url redis://:hunter2@127.0.0.1:{unused} --oidc-issuer http://127.0.0.1:{unused}
        --oidc-audience a --oidc-roles {{"a":"viewer"}} --templates {templates}"""

    faults = doctor(*flags.split(), cwd=tmp_path, environment=s3)

    assert_faults(
        faults,
        database="--database-url",
        redis="--redis-url",
        storage="the bucket exists",
        authentication="--oidc-issuer",
        templates="mars.kubeconfig",
        shards="There are none",
    )
    assert "must start with a program's name" in faults["templates"]


def test_a_scaled_installation_that_is_not_whole(scaled, postgresql, tmp_path):
    server = scaled.server("--auth")
    flags = [*scaled.flags, "--templates", scaled.templates, "--auth"]

    assert_faults(
        doctor(*flags, "--data", server.data), processes="No worker", authentication="nexus token create"
    )
    assert_faults(
        doctor(*flags, "--data", tmp_path / "other"), storage="another store", signing_keys="use others"
    )
    with postgresql.database() as empty:
        assert_faults(doctor(*flags, "--database-url", empty, cwd=tmp_path), database="Run `nexus migrate`.")


def test_a_fleet_that_can_start_nothing_is_not_called_well(scaled):
    server = scaled.server()
    scaled.worker("--local-shard", "other")
    eventually(lambda: server.http.post("/api/v1/shards/other/cordon").is_success)

    faults = doctor(
        *scaled.flags, "--templates", scaled.templates, "--data", server.data, "--local-shard", "gone"
    )

    assert_faults(faults, shard_gone="No running worker", shards="All are cordoned")


def test_without_its_database_nothing_is_said_of_the_tokens(tmp_path):
    url = f"postgresql://nexus@127.0.0.1:{free_ports(1)[0]}/a"

    faults = doctor("--auth", "--database-url", url, cwd=tmp_path)

    assert ("database" in faults, "authentication" in faults) == (True, False)


def test_the_public_url_must_lead_to_this_installation(start_server, tmp_path):
    server = start_server()
    flags = ["--data", server.data, "--templates", tmp_path / "templates", "--public-url"]
    (tmp_path / "other").mkdir()

    assert_faults(doctor(*flags, f"http://127.0.0.1:{free_ports(1)[0]}"), public_url="does not answer")
    with Server(tmp_path / "other", "--templates", tmp_path / "templates") as other:
        assert_faults(doctor(*flags, other.url), public_url="answered 403")


def test_each_shard_is_checked_for_its_reach_its_rights_and_its_namespace(control_plane, tmp_path):
    namespace = Namespace(control_plane, "examined")
    namespace.kubectl("create", "role", "reader", "--verb=get,list,watch", "--resource=jobs,pods,events")
    namespace.kubectl("create", "rolebinding", "reader", "--role=reader", "--serviceaccount=examined:default")
    shards = tmp_path / "shards"
    control_plane.write_kubeconfig(shards / "well.kubeconfig")
    control_plane.write_kubeconfig(shards / "dead.kubeconfig", port=free_ports(1)[0])
    control_plane.write_kubeconfig(shards / "stale.kubeconfig", token="hunter2")
    weak = control_plane.write_kubeconfig(
        shards / "weak.kubeconfig", token=namespace.kubectl("create", "token", "default")
    )

    faults = doctor("--shards", shards, "--kubeconfig", weak, "--namespace", "examined", cwd=tmp_path)
    elsewhere = doctor("--shards", shards, "--templates", tmp_path, "--namespace", "absent", cwd=tmp_path)

    assert_faults(
        faults,
        shard_dead="cannot be reached",
        shard_stale="Unauthorized",
        shard_weak="may not create, patch, delete on jobs; deletecollection on pods; get on pods/log",
        templates="list, watch on nexusalgorithmtemplates",
        public_url="is the pod itself",
    )
    assert "shard well" not in faults
    assert_faults(elsewhere, shard_well="kubectl create namespace absent")
