"""Measures what the agent costs on a real node with 100 pods, and how soon it limits a new Mid pod."""

import argparse
import json
import time
from typing import Any

import psutil

from tests.deploy.helm import CHART, helm
from tests.support.cluster.control_plane import kubernetes
from tests.support.cluster.node import NODE_IP
from tests.support.nexus import NEXUS
from tests.support.processes import eventually

PODS = 100
NEWCOMERS = 8
MID = {"kubernetes.io/mid-cpu": "1", "kubernetes.io/mid-memory": "32Mi"}
SETTINGS = {"warmUpMinutes": 0, "midUnallocatedPercent": 100}
FLAGS = [
    "--node=node",
    "--kubeconfig=kubeconfig",
    f"--kubelet-url=https://{NODE_IP}:10250",
    "--cgroup-root=/sys/fs/cgroup",
    "--limit-mid-pods",
    f"--mid={json.dumps(SETTINGS)}",
]
# The first thing that the container does is to read its pod's limit, through the mount below.
PEEK = "cat /host/kubepods/besteffort/pod$UID/memory.limit_in_bytes; exec sleep 3600"


def pod(name: str, *, is_mid: bool) -> dict[str, Any]:
    container = {
        "name": "a",
        "image": "localhost/busybox:local",
        "command": ["sh", "-c", PEEK],
        "env": [{"name": "UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
        "resources": {"limits": MID} if is_mid else {"requests": {"cpu": "5m", "memory": "64Mi"}},
        "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": True}],
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "host", "hostPath": {"path": "/sys/fs/cgroup/memory"}}],
    }
    metadata = {"name": name, "labels": {"nexus.runs/installation": "bench"}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": spec | {"priorityClassName": "koord-mid" * is_mid},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120)
    seconds = parser.parse_args().seconds
    pinning = {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"}
    with kubernetes(with_node=True, kubelet=pinning) as cluster:
        kinds = helm(
            "template",
            "a",
            CHART,
            "-s",
            "templates/koordinator-kinds.yaml",
            values={"agent": {"enabled": True}},
        )
        cluster.kubectl("apply", "-f", "-", stdin=kinds)
        entry = cluster.node.start("agent", NEXUS, "agent", *FLAGS)

        def run(*pods: dict[str, Any]) -> None:
            cluster.apply(*pods)
            eventually(lambda: all(each["status"]["phase"] == "Running" for each in cluster.pods()), 600)

        run(*(pod(f"pod-{number}", is_mid=number % 2 == 1) for number in range(PODS)))
        (agent,) = psutil.Process(entry.pid).children()
        before = sum(agent.cpu_times()[:2])
        time.sleep(seconds)
        share = (sum(agent.cpu_times()[:2]) - before) / seconds
        megabytes = agent.memory_info().rss / 1e6
        print(f"With {PODS} pods: {share:.2%} of a core, and {megabytes:.0f} MB; targets: 1% and 100 MB")
        offered = json.loads(cluster.get("/api/v1/nodes/node"))["status"]["allocatable"]
        print("It offers", *(f"{name} {offered[name]}" for name in MID))
        for number in range(NEWCOMERS):
            run(pod(f"new-{number}", is_mid=True))
        for kind, names in (
            ("in the burst", [f"pod-{n}" for n in range(1, PODS, 2)]),
            ("one by one", [f"new-{n}" for n in range(NEWCOMERS)]),
        ):
            in_time = sum(cluster.kubectl("logs", name).strip() == str(32 << 20) for name in names)
            print(f"Mid pods started {kind}, limited before their first command: {in_time} of {len(names)}")


if __name__ == "__main__":
    main()
