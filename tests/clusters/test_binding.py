"""The shard `west` is bound to the cluster without nodes. The one with a node is the wrong cluster."""

import json
import uuid
from contextlib import closing

import pytest

from nexus.kube.bound import BoundCluster
from nexus.kube.cluster import ClusterError
from nexus.kube.identity import Identity
from tests.support.cluster.faults import Refusal
from tests.support.cluster.namespace import Namespace
from tests.support.nexus import nexus
from tests.support.processes import eventually

WRONG = "leads to another cluster"
STRANGERS_JOB = {
    "apiVersion": "batch/v1",
    "kind": "Job",
    "metadata": {"name": "theirs", "labels": {"science.sneaksanddata.com/nexus-component": "algorithm-run"}},
    "spec": {
        "suspend": True,
        "template": {"spec": {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}},
    },
}


@pytest.fixture
def wrong(cluster):
    yield cluster
    cluster.delete_all_jobs()


def launched(server):
    run_id = server.submit("mark")
    eventually(lambda: server.get(run_id)["stage"] == "RUNNING")
    return run_id


def lead(proxy, cluster):
    """As a load balancer would: at the same address, with no error, and with the open watches left alone."""
    proxy.cluster = cluster


def uids(cluster):
    return sorted(job["metadata"]["uid"] for job in cluster.jobs())


def test_a_kubeconfig_for_another_cluster_harms_no_run_and_every_tool_says_so(
    start_west, control_plane, wrong, tmp_path
):
    server, kubeconfig = start_west(), tmp_path / "shards/west.kubeconfig"
    run_id, right, jobs = launched(server), kubeconfig.read_text(), uids(control_plane)
    wrong.apply(STRANGERS_JOB)
    strangers, flags = uids(wrong), ["--data", server.data, "--shards", kubeconfig.parent]

    wrong.write_kubeconfig(kubeconfig)
    server.reason_mentions(run_id, WRONG)
    server.stop()
    server.start()
    waiting = server.submit("mark")
    server.reason_mentions(waiting, WRONG)

    assert "nexus shards rebind west" in server.cli("shards").stdout
    assert WRONG in server.cli("why", run_id).stdout
    doctor = nexus("doctor", *flags, "--templates", tmp_path / "templates")
    assert (doctor.returncode, f"FAIL  shard west: Its kubeconfig {WRONG}" in doctor.stdout) == (1, True)
    audit = nexus("audit", "--delete", *flags)
    assert (audit.returncode, WRONG in audit.stderr, uids(wrong)) == (2, True, strangers)

    kubeconfig.write_text(right)
    eventually(lambda: server.get(waiting)["stage"] == "RUNNING")
    assert (server.get(run_id)["stage"], set(jobs) < set(uids(control_plane))) == ("RUNNING", True)
    refusal = server.cli("shards", "rebind", "west")
    assert (refusal.returncode, "has not been seen to lead to another" in refusal.stderr) == (2, True)


def test_an_address_that_comes_to_lead_elsewhere_gets_no_job_until_an_operator_rebinds(
    start_west, faults, wrong
):
    server = start_west()
    run_id = launched(server)

    lead(faults, wrong)
    later = server.submit("mark")
    eventually(lambda: server.shards()["west"]["needsRebind"])

    assert (wrong.jobs(), server.get(run_id)["stage"], server.shards()["west"]["state"]) == (
        [],
        "RUNNING",
        "unreachable",
    )
    assert server.cli("shards", "rebind", "west").stdout == "Shard west is bound to its new cluster.\n"
    assert server.finished(run_id)["error"]["kind"] == "job-deleted"
    eventually(lambda: wrong.jobs(later))


def test_a_cancelled_runs_job_is_not_taken_for_deleted_in_the_wrong_cluster(
    start_west, faults, control_plane, wrong
):
    server = start_west()
    run_id = launched(server)

    lead(faults, wrong)
    server.cancel(run_id)
    eventually(lambda: server.shards()["west"]["needsRebind"])

    assert server.get(run_id)["attempts"][0]["state"] == "STOPPING"
    lead(faults, control_plane)
    eventually(lambda: not control_plane.jobs(run_id) and server.shards()["west"]["state"] == "ready")


def test_a_write_that_is_repeated_after_a_401_does_not_follow_a_changed_kubeconfig(faults, wrong, tmp_path):
    kubeconfig, seen = tmp_path / "shards/west.kubeconfig", []

    def expire(call):
        return wrong.write_kubeconfig(kubeconfig) and Refusal(401, "expired") if call.creates_job else None

    def bind_to_the_first(found, _):
        seen.append(found)
        return None if seen[0].matches(found) else WRONG

    faults.fault = expire
    with (
        closing(BoundCluster(kubeconfig, 100, "nexus", bind_to_the_first)) as cluster,
        pytest.raises(ClusterError, match=WRONG),
    ):
        cluster.call("POST", "/apis/batch/v1/namespaces/nexus/jobs", body=STRANGERS_JOB)

    assert wrong.jobs() == []


def test_a_shard_without_live_runs_follows_its_kubeconfig(start_west, faults, wrong):
    server = start_west()
    eventually(lambda: server.shards()["west"]["state"] == "ready" and server.shards()["west"]["nodes"] == 0)

    lead(faults, wrong)
    run_id = server.submit("mark")

    eventually(lambda: wrong.jobs(run_id) and server.shards()["west"]["nodes"] == 1)


def test_one_cluster_under_two_names_is_reported(start_west, control_plane, tmp_path):
    control_plane.write_kubeconfig(tmp_path / "shards/twin.kubeconfig")
    server = start_west()

    eventually(lambda: server.shards()["west"]["sameClusterAs"] == ["twin"])

    assert "the same cluster as west" in server.cli("shards").stdout
    flags = ["--data", server.data, "--shards", tmp_path / "shards", "--templates", tmp_path / "templates"]
    assert "twin and west are the same cluster" in nexus("doctor", *flags).stdout


def test_a_namespaced_account_knows_its_cluster_through_a_new_token_address_and_authority(
    start_west, control_plane, tmp_path
):
    """The last change replaces the very ConfigMap by which the cluster was known."""
    space = Namespace(control_plane, f"bound-{uuid.uuid4().hex[:8]}")
    space.kubectl(
        "create", "rolebinding", "a", "--clusterrole=admin", f"--serviceaccount={space.name}:default"
    )
    kubeconfig, authority = tmp_path / "shards/west.kubeconfig", tmp_path / "bundle.crt"
    authority.write_text(control_plane.authority.read_text() * 2)

    def renew(**cluster):
        token = space.kubectl("create", "token", "default").strip()
        document = json.loads(control_plane.write_kubeconfig(tmp_path / "draft", token=token).read_text())
        document["clusters"][0]["cluster"] |= cluster
        kubeconfig.write_text(json.dumps(document))

    def identity():
        cluster = BoundCluster(kubeconfig, 100, space.name, lambda *_: None)
        cluster.call("GET", "/version")
        cluster.close()
        return cluster.identity

    renew()
    before, server = identity(), start_west("--namespace", space.name)
    first = launched(server)

    renew(**{"certificate-authority": str(authority)})
    assert (before.system_uid, before.matches(identity()), before == identity()) == (None, True, False)

    space.kubectl("delete", "configmap/kube-root-ca.crt")
    eventually(lambda: space.find("configmap/kube-root-ca.crt"))
    launched(server)
    assert (server.get(first)["stage"], WRONG in server.log) == ("RUNNING", False)


@pytest.mark.parametrize(
    ("bound", "found", "is_same"),
    [
        (Identity("a", "x"), Identity("a", "y"), True),
        (Identity("a", "x"), Identity("b", "x"), False),
        (Identity("a", "x"), Identity(None, "x"), True),
        (Identity(None, "x", "ca"), Identity(None, None, "ca"), False),
        (Identity(None, None, "ca"), Identity("a", "x", "ca"), True),
        (Identity(None, None, "ca"), Identity(None, None, "other"), False),
    ],
)
def test_the_most_trusted_mark_decides(bound, found, is_same):
    assert bound.matches(found) == is_same


def test_options_before_a_subcommand_are_not_silently_dropped():
    done = nexus("shards", "--url", "http://127.0.0.1:1", "remove", "west")

    assert (done.returncode, done.stderr) == (2, "nexus: Put the options after `remove`.\n")
