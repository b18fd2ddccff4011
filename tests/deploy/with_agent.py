"""The chart's agent on a real node, and a server that has only the rights of the chart's shard."""

import json
from contextlib import contextmanager

from nexus.placement import cpusets
from tests.deploy.helm import CHART, helm
from tests.support.manifests import asking, template, write_manifests
from tests.support.nexus import Server
from tests.support.processes import eventually

AGENT = {
    "enabled": True,
    "limitMidPods": True,
    # The pinned run needs all that a node of two CPUs has, and how busy the machine is must not matter.
    "resources": {"requests": {"cpu": "0"}},
    "mid": {
        "midReclaimMode": "static",
        "midStaticCPUReservedPercent": 50,
        "midStaticMemoryReservedPercent": 50,
        "sampleSeconds": 1,
    },
}
EAT = "dd if=/dev/zero of=/dev/null bs=64M count=1 || exit $?"
MID = {"dispatch": {"tier": "mid"}}
TEMPLATES = [
    template("pinned", "sleep 600", computeResources=asking(memory="32Mi"), dispatch={"exclusiveCpus": 1}),
    template("spinning", "while true; do :; done", computeResources=asking("20m", "32Mi"), **MID),
    template(
        "hungry",
        f"sleep 1; while true; do {EAT}; sleep 1; done",
        computeResources=asking("500m", "32Mi"),
        **MID,
    ),
    template("ordinary", f"while true; do {EAT}; sleep 1; done"),
]


def annotations(cluster):
    found = json.loads(cluster.get(cpusets.TOPOLOGIES_PATH))["items"]
    return found[0]["metadata"]["annotations"] if found else {}


@contextmanager
def installed(cluster, values, folder):
    helm(
        "install",
        "pinning",
        CHART,
        "-n",
        "nexus",
        values=values | {"mode": "shard", "agent": AGENT},
        cluster=cluster,
    )
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    cluster.write_kubeconfig(
        folder / "shards/home.kubeconfig",
        token=cluster.kubectl("create", "token", "pinning-nexus-shard").strip(),
    )
    where = "--templates", write_manifests(folder / "templates", *TEMPLATES), "--shards", folder / "shards"
    with Server(folder, *where, "--report-grace-seconds", 0) as server:
        try:
            eventually(lambda: cpusets.ALLOCATIONS in annotations(cluster), 120)
            yield server
        finally:
            print(cluster.kubectl("logs", "daemonset/pinning-nexus-agent"))
