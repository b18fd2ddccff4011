"""Nodes that die or go, under Kubernetes' real node controller."""

import json
from contextlib import ExitStack

import pytest

from tests.support.cluster.control_plane import kubernetes
from tests.support.cluster.stand_in import stand_in_node
from tests.support.manifests import asking, template, write_manifests
from tests.support.nexus import Server
from tests.support.processes import eventually

pytestmark = pytest.mark.slow

HOLD = 'echo ready > "$NEXUS_RUN_ID-$NEXUS_ATTEMPT"; exec sleep 600'
ONE_CPU = {"computeResources": asking(1)}
CLAIM = {"storageMounts": {"data": {"name": "data", "mountPath": "/data"}}}
MANIFESTS = [
    template("waits", HOLD, **ONE_CPU),
    template("relaunches", HOLD, dispatch={"onLostShard": "relaunch", "lostShardGraceSeconds": 2}, **ONE_CPU),
    template("tied", HOLD, runtimeEnvironment=CLAIM, **ONE_CPU),
]
STORAGE = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
VOLUME = [
    {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": "data"},
        "spec": STORAGE | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}},
    },
    {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "data"},
        "spec": STORAGE | {"resources": {"requests": {"storage": "1Gi"}}},
    },
]


def test_a_pod_that_may_live_follows_its_template_and_one_that_is_gone_is_replaced(control_plane, tmp_path):
    with ExitStack() as stack:
        # The stand-in kubelet reports every 10 s.
        east = stack.enter_context(
            kubernetes(with_crds=False, controller_flags="--node-monitor-grace-period=13s")
        )
        east.apply(*VOLUME)
        for name, cluster in (("east", east), ("west", control_plane)):
            cluster.write_kubeconfig(tmp_path / f"shards/{name}.kubeconfig")
        stack.callback(control_plane.delete_all_jobs)
        stack.enter_context(stand_in_node(control_plane, tmp_path, {"cpu": "3"}))
        flags = [
            "--templates",
            write_manifests(tmp_path / "templates", *MANIFESTS),
            "--shards",
            tmp_path / "shards",
        ]
        server = stack.enter_context(Server(tmp_path, *flags, "--move-after-seconds", 1))
        with stand_in_node(east, tmp_path, {"cpu": "3"}, stays=True) as node:
            eventually(lambda: server.http.post("/api/v1/shards/west/cordon").is_success)
            waits, relaunches, tied = ids = [server.submit(each["metadata"]["name"]) for each in MANIFESTS]
            for run_id in ids:
                server.started(run_id)
            server.http.post("/api/v1/shards/west/uncordon").raise_for_status()

        eventually((tmp_path / f"{relaunches}-2").exists, 90)
        reason = server.reason_mentions(waits, f"Node {node} does not answer")["reason"]
        assert (server.get(relaunches)["shard"], "may still run" in reason) == ("west", True)

        # Kubernetes' collector does this to the pods of a Node that has been deleted, after about a minute.
        east.kubectl("delete", "node", node)
        gone = {"phase": "Failed", "conditions": [{"type": "DisruptionTarget", "status": "True"}]}
        for pod in (east.pods(run_id)[0]["metadata"]["name"] for run_id in (waits, tied)):
            east.kubectl("patch", "pod", pod, "--subresource=status", "-p", json.dumps({"status": gone}))
            east.kubectl("delete", "pod", pod, "--force", "--wait=false")

        eventually((tmp_path / f"{waits}-2").exists, 90)
        server.reason_mentions(tied, "its claim data keeps it from moving")
        assert [server.get(run_id)["shard"] for run_id in (waits, tied)] == ["west", "east"]
    assert "Traceback" not in server.log
