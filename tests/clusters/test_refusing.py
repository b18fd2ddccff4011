"""Runs that a shard cannot start, and shards that can start no run."""

import json
import socket
import uuid
from contextlib import ExitStack, closing

import pytest

from nexus.admission.capacity import ShardTerms
from nexus.kube.cluster import Cluster
from nexus.runs.records import AttemptId
from nexus.shards.kubernetes.shard import KubernetesShard
from nexus.templates.jobs.labels import ATTEMPT, INSTALLATION, RUN_ID
from tests.support.cluster.namespace import Namespace
from tests.support.cluster.stand_in import stand_in_node
from tests.support.manifests import asking, template, workgroup, write_manifests
from tests.support.nexus import Server, nexus
from tests.support.processes import eventually, free_ports

CLAIM = {"storageMounts": {"absent": {"name": "absent", "mountPath": "/data"}}}
MANIFESTS = [
    workgroup("west-pool", "west"),
    template("small", workgroup="west-pool", computeResources=asking(1)),
    template("large", workgroup="west-pool", computeResources=asking(8)),
    template("mounting", workgroup="west-pool", computeResources=asking(1), runtimeEnvironment=CLAIM),
    template("roaming", computeResources=asking(8)),
]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(control_plane, tmp_path, stack):
    control_plane.write_kubeconfig(tmp_path / "shards/west.kubeconfig")
    stack.callback(control_plane.delete_all_jobs)

    def start(*flags):
        templates = write_manifests(tmp_path / "templates", *MANIFESTS)
        server = Server(tmp_path, "--templates", templates, "--shards", tmp_path / "shards", *flags)
        stack.callback(lambda: pytest.fail(server.log) if "Traceback" in server.log else None)
        return stack.enter_context(server)

    return start


def set_quota(space, limit, stack):
    space.kubectl("create", "quota", "whole", f"--hard={limit}")
    stack.callback(space.kubectl, "delete", "quota", "whole", "--ignore-not-found")
    eventually(lambda: "used" in json.loads(space.kubectl("get", "quota/whole", "-ojson"))["status"])


def west(server):
    return next((each for each in server.http.get("/api/v1/shards").json()["items"]), {})


def test_what_cannot_start_holds_no_place_and_then_fails_with_the_cause(
    start, control_plane, tmp_path, stack
):
    set_quota(control_plane, "requests.cpu=4", stack)
    stack.enter_context(stand_in_node(control_plane, tmp_path))
    server = start("--max-pending", 2, "--start-grace-seconds", 600, "--move-after-seconds", 600)
    hopeless = [server.submit(name) for name in ("large", "large", "mounting", "mounting")]
    server.reason_mentions(hopeless[1], "exceeded quota")
    server.reason_mentions(hopeless[3], 'persistentvolumeclaim "absent" not found')

    assert server.finished(server.submit("small"))["stage"] == "COMPLETED"
    assert "--max-pending is 2" in server.get(server.submit("large"))["reason"]

    server.stop()
    server = start("--start-grace-seconds", 0)
    ends = [(run["stage"], run["error"]["kind"]) for run in map(server.finished, hopeless)]
    assert ends == [("SCHEDULING_FAILED", kind) for kind in ["beyond-quota"] * 2 + ["missing-claim"] * 2]
    assert "limited: requests.cpu=4" in server.get(hopeless[0])["error"]["details"]


def test_a_run_tries_each_of_its_shards_once_before_it_fails(start, control_plane, tmp_path, stack):
    set_quota(control_plane, "requests.cpu=4", stack)
    control_plane.write_kubeconfig(tmp_path / "shards/twin.kubeconfig")
    server = start("--start-grace-seconds", 6)
    eventually(
        lambda: [each["nodes"] for each in server.http.get("/api/v1/shards").json()["items"]] == [0, 0]
    )

    run = server.finished(server.submit("roaming"))

    assert (run["error"]["kind"], run["attempt"]) == ("beyond-quota", 2)
    (move,) = [line for line in server.messages(run["id"]) if "withdrawn" in line]
    assert f"cannot start on shard {({'west', 'twin'} - {run['shard']}).pop()}" in move


def test_runs_sent_while_there_was_no_node_return_to_their_queue(start, control_plane, tmp_path, stack):
    server = start("--max-pending", 2, "--move-after-seconds", 1)
    large = [server.submit("large") for _ in range(2)]
    for run_id in large:
        server.reason_mentions(run_id, "Unschedulable")

    stack.enter_context(stand_in_node(control_plane, tmp_path, {"cpu": "2"}))

    assert server.finished(server.submit("small"))["stage"] == "COMPLETED"
    for run_id in large:
        server.reason_mentions(run_id, "no node there would fit it")
        eventually(lambda: not control_plane.jobs(run_id))  # noqa: B023


def test_a_shard_says_that_it_refuses_jobs_before_any_run_meets_it(start, control_plane, tmp_path, stack):
    set_quota(control_plane, "count/jobs.batch=0", stack)
    server = start()

    eventually(lambda: west(server).get("state") == "refusing")

    assert "it refuses Jobs: the namespace's quota is full" in server.cli("shards").stdout
    assert server.http.get("/readyz").json() == {"status": "ok", "unusableShards": {"refusing": 1}}
    eventually(lambda: 'nexus_shard_refusing{shard="west"} 1.0' in server.http.get("/metrics").text)
    where = "--templates", tmp_path / "templates", "--shards", tmp_path / "shards"
    assert "It refuses Jobs: jobs.batch" in nexus("doctor", *where, cwd=tmp_path).stdout
    control_plane.kubectl("delete", "quota", "whole")
    eventually(lambda: west(server)["state"] == "ready")
    assert control_plane.jobs() == []


def dead_webhook(control_plane, namespace, resource, stack, port=None):
    hook = {
        "name": "dead.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{port or free_ports(1)[0]}"},
        "rules": [
            {"apiGroups": ["*"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": [resource]}
        ],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind, version = "ValidatingWebhookConfiguration", "admissionregistration.k8s.io/v1"
    control_plane.apply(
        {"apiVersion": version, "kind": kind, "metadata": {"name": "dead"}, "webhooks": [hook]}
    )
    stack.callback(control_plane.kubectl, "delete", kind, "dead", "--ignore-not-found")


def test_runs_wait_for_a_webhook_on_pods_that_is_down(start, control_plane, stack):
    dead_webhook(control_plane, "nexus", "pods", stack)
    server = start("--start-grace-seconds", 0)
    run_id = server.submit("small")

    server.reason_mentions(run_id, "failed calling webhook")
    assert (west(server)["state"], "dead.example.com" in west(server)["problem"]) == ("refusing", True)
    control_plane.kubectl("delete", "ValidatingWebhookConfiguration", "dead")

    server.reason_mentions(run_id, "Unschedulable")
    assert west(server)["state"] == "ready"


def test_each_way_in_which_a_cluster_refuses_all_jobs_is_named(control_plane, tmp_path, monkeypatch):
    space = Namespace(control_plane, "refusing")
    space.kubectl("create", "serviceaccount", "idle")
    without_rights = space.kubectl("create", "token", "idle").strip()

    def refusal(namespace=space.name, token=None):
        cluster = Cluster(control_plane.write_kubeconfig(tmp_path / "kubeconfig", token=token))
        with closing(KubernetesShard(ShardTerms("west", 9), cluster, namespace, "ours")) as shard:
            return shard.refusal() or ""

    assert refusal() == ""
    assert refusal(token="revoked") == "Unauthorized"
    assert refusal(token=without_rights).startswith("the kubeconfig lacks a right")
    assert refusal("absent") == 'namespaces "absent" not found'
    with ExitStack() as inner:
        dead_webhook(control_plane, space.name, "jobs", inner)
        eventually(lambda: "failed calling webhook" in refusal())
    with ExitStack() as inner:
        silent = inner.enter_context(socket.create_server(("127.0.0.1", 0)))
        dead_webhook(control_plane, space.name, "jobs", inner, silent.getsockname()[1])
        inner.enter_context(monkeypatch.context()).setattr("nexus.kube.cluster.READ_SECONDS", 2)
        eventually(lambda: "as when a webhook hangs" in refusal())
    space.kubectl("delete", "namespace", space.name, "--wait=false")
    eventually(lambda: "is being terminated" in refusal())


def test_a_create_that_meets_its_own_job_has_it_shown_again(control_plane, stack):
    attempt = AttemptId(str(uuid.uuid4()), 1)
    pod = {"restartPolicy": "Never", "containers": [{"name": attempt.run_id, "image": "none"}]}
    labels = {INSTALLATION: "ours", RUN_ID: attempt.run_id, ATTEMPT: "1"}
    job = {
        "metadata": {"name": attempt.job_name, "labels": labels},
        "spec": {"completions": 0, "template": {"metadata": {}, "spec": pod}},
    }
    shard = KubernetesShard(ShardTerms("west", 9), Cluster(control_plane.kubeconfig), "nexus", "ours")
    stack.callback(control_plane.delete_all_jobs)
    stack.callback(shard.close)
    uid, watch = shard.create(job, None), shard.watch()
    eventually(lambda: any(each.ended for each in next(watch).jobs))
    eventually(lambda: not next(watch).jobs)

    assert shard.create(job, None) == uid

    eventually(lambda: [(each.uid, each.ended) for each in next(watch).jobs] == [(uid, True)])
