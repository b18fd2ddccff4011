"""The agent and the dispatcher on a real control plane. The machine is made up, with cgroups of version 2."""

import json
import signal
import ssl
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest

from nexus.placement import cpusets
from tests.agent.machine import PAIRED, limits_in, write_cgroup, write_cpus
from tests.deploy.helm import CHART, helm
from tests.support.cluster.stand_in import stand_in_node
from tests.support.forked import Forked
from tests.support.manifests import asking, template, workgroup, write_manifests
from tests.support.nexus import Server, clean_environment
from tests.support.processes import eventually, free_ports

MID_CPU, MID_MEMORY = "kubernetes.io/mid-cpu", "kubernetes.io/mid-memory"
CONFIG = {
    "cpuManagerPolicy": "static",
    "cpuManagerPolicyOptions": {"full-pcpus-only": "true"},
    "kubeReserved": {"cpu": "1"},
}
IDLE = '{"policyName":"static","defaultCpuSet":"0-7","checksum":1}'
HOLD = "exec sleep 600"
# Placement does not know of pod affinity, so it sends these where they cannot start.
BESIDE_NOBODY = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "absent"}}}
TEMPLATES = [
    workgroup(
        "lonely",
        "west",
        affinity={"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [BESIDE_NOBODY]}},
    ),
    template("stuck", workgroup="lonely", computeResources=asking(), dispatch={"exclusiveCpus": 2}),
    template("plain"),
    template("lender", HOLD, computeResources=asking(3, "10Gi")),
    *(
        template(f"pinned-{count}", HOLD, computeResources=asking(), dispatch={"exclusiveCpus": count})
        for count in (3, 4)
    ),
    template("mid", HOLD, computeResources=asking(2), dispatch={"tier": "mid", "fallback": True}),
]


class Kubelet(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"kubeletconfig": CONFIG}).encode())


class Site(ExitStack):
    def start(self, cluster, folder):
        self.cluster, self.cgroups, self.state = cluster, folder / "cgroup", folder / "cpu_manager_state"
        self.callback(cluster.delete_all_jobs)
        self.other = self.enter_context(stand_in_node(cluster, folder))
        self.node = self.enter_context(stand_in_node(cluster, folder))
        self.callback(cluster.kubectl, "delete", "noderesourcetopologies", "--all")
        self.state.write_text(IDLE)
        write_cgroup(self.cgroups, "0" * 32)
        (self.port,), self.log = free_ports(1), folder / "agent.log"
        flags = {
            "node": self.node,
            "kubeconfig": cluster.kubeconfig,
            "kubelet-url": self._start_kubelet(),
            "kubelet-root": folder,
            "cgroup-root": self.cgroups,
            "cpu-folder": write_cpus(folder / "cpu", PAIRED),
            "mid": "{warmUpMinutes: 0, sampleSeconds: 0.2, degradeTimeMinutes: 0.05}",
            "metrics-port": self.port,
        }
        command = [
            "nexus",
            "agent",
            "--limit-mid-pods",
            *(f"--{name}={value}" for name, value in flags.items()),
        ]
        self.agent = Forked(command, stdout=self.log, stderr=self.log, env=clean_environment())
        self.callback(self.agent.kill)
        cluster.write_kubeconfig(folder / "shards/west.kubeconfig")
        where = (
            "--templates",
            write_manifests(folder / "templates", *TEMPLATES),
            "--shards",
            folder / "shards",
        )
        self.server = self.enter_context(Server(folder, *where, "--move-after-seconds", 2))
        eventually(lambda: "not-ready" not in cluster.get("/api/v1/nodes"))
        eventually(lambda: cpusets.ALLOCATIONS in self.annotations())

    def _start_kubelet(self):
        kubelet, tls = (
            self.enter_context(HTTPServer(("127.0.0.1", 0), Kubelet)),
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        )
        tls.load_cert_chain(*(self.cluster.authority.with_name(f"tls.{part}") for part in ("crt", "key")))
        kubelet.socket = tls.wrap_socket(kubelet.socket, server_side=True)
        threading.Thread(target=kubelet.serve_forever, args=[0.02], daemon=True).start()
        self.callback(kubelet.shutdown)
        return f"https://127.0.0.1:{kubelet.server_port}"

    def annotations(self):
        return next(
            (
                each["metadata"]["annotations"]
                for each in json.loads(self.cluster.get(cpusets.TOPOLOGIES_PATH))["items"]
            ),
            {},
        )

    def mid(self):
        status = json.loads(self.cluster.get(f"/api/v1/nodes/{self.node}"))["status"]
        return [
            status[side].get(name) for side in ("capacity", "allocatable") for name in (MID_CPU, MID_MEMORY)
        ]

    def pod_of(self, run_id):
        self.server.started(run_id)
        return self.cluster.pods(run_id)[-1]

    def metrics(self):
        return httpx2.get(f"http://127.0.0.1:{self.port}/metrics", trust_env=False).text


@pytest.fixture(scope="module")
def kinds(control_plane):
    manifests = helm(
        "template",
        "nexus",
        CHART,
        "-s",
        "templates/koordinator-kinds.yaml",
        values={"agent": {"enabled": True}},
    )
    control_plane.kubectl("apply", "-f", "-", stdin=manifests)
    control_plane.kubectl("wait", "--for=condition=Established", "crd", "--all")


@pytest.fixture
def site(control_plane, kinds, tmp_path):
    with Site() as site:
        site.start(control_plane, tmp_path)
        yield site
        assert "Traceback" not in site.log.read_text() + site.server.log


def test_pinned_runs_follow_the_report_and_wait_out_a_broken_one(site):
    server = site.server
    assert site.annotations()[cpusets.ALLOCATIONS] == "null"
    for broken, words in (
        (IDLE[:30], "truncated"),
        (None, "No such file"),
        (IDLE[:-1] + ',"entries":{"a":{"b":"x"}}}', "'x' is not"),
    ):
        site.state.write_text(broken) if broken else site.state.unlink()
        eventually(lambda words=words: words in site.annotations().get(cpusets.PROBLEM, ""))
        assert site.annotations().keys() == {cpusets.POLICY, cpusets.TOPOLOGY, cpusets.PROBLEM}
    eventually(lambda: server.shards()["west"]["cpuReportProblems"])
    first = server.submit("pinned-4")
    server.reason_mentions(first, "cannot read the kubelet's cpu_manager_state")
    assert server.finished(server.submit("plain"))["stage"] == "COMPLETED"
    assert "1 of its nodes: its CPU report is unusable" in server.cli("shards").stdout
    assert 'nexus_agent_problem{duty="cpu_report"} 1' in site.metrics()

    site.state.write_text(IDLE)

    pod = site.pod_of(first)
    assert (pod["spec"]["nodeName"], pod["status"]["qosClass"]) == (site.node, "Guaranteed")
    second = server.submit("pinned-4")
    server.reason_mentions(second, "1 without 4 free exclusive CPUs")
    server.reason_mentions(server.submit("pinned-3"), "pins only whole cores of 2 CPUs")
    site.state.write_text(
        json.dumps({"policyName": "static", "entries": {pod["metadata"]["uid"]: {"a": "2-5"}}})
    )
    eventually(lambda: pod["metadata"]["name"] in site.annotations().get(cpusets.ALLOCATIONS, ""))
    assert [each["cpuset"] for each in json.loads(site.annotations()[cpusets.SHARED_POOLS])] == ["0-1", "6-7"]
    server.cancel(first)
    site.state.write_text(IDLE)
    assert site.pod_of(second)["spec"]["nodeName"] == site.node

    site.cluster.kubectl("cordon", site.node)
    site.cluster.evict(site.pod_of(second)["metadata"]["name"])
    server.reason_mentions(second, "marked unschedulable")
    site.cluster.kubectl("uncordon", site.node)
    eventually(lambda: server.get(second)["attempt"] == 2)
    assert "ended, and the next has no room" in server.cli("get", second).stdout
    server.cancel(second)

    stuck = server.submit("stuck")
    eventually(lambda: server.get(stuck)["attempt"] == 2)
    assert "it could not start on shard west" in server.cli("get", stuck).stdout


def test_mid_capacity_is_measured_used_limited_and_withdrawn(site):
    server = site.server
    site.cluster.kubectl("cordon", site.other)
    lender = write_cgroup(site.cgroups, site.pod_of(server.submit("lender"))["metadata"]["uid"], memory=10**9)
    offered = ["3k", str(10 * 2**30 - 11 * 10**8)] * 2
    eventually(
        lambda: (
            site.mid() == offered
            and len(server.shards()["west"]["tiers"]) == 4
            and server.shards()["west"]["tiers"][2]["allocatable"] == "3"
        )
    )

    in_tier, fallen = (site.pod_of(run_id) for run_id in [server.submit("mid") for _ in range(2)])

    assert [each["spec"]["priority"] for each in (in_tier, fallen)] == [7000, 0]
    assert fallen["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "2"
    cgroup = write_cgroup(site.cgroups, in_tier["metadata"]["uid"])
    eventually(
        lambda: (
            limits_in(cgroup) == {"cpu.weight": "79", "cpu.max": "200000 100000", "memory.max": str(2**30)}
        )
    )
    assert ["west", "mid", "cpu", "3", "2", "2"] in [
        line.split() for line in server.cli("shards").stdout.splitlines()
    ]
    assert 'nexus_tier_limits{resource="cpu",shard="west",tier="mid"} 2.0' in server.http.get("/metrics").text
    for gauge in ("node_resource_allocatable", "container_resource_requests", "container_resource_limits"):
        assert any(
            line.startswith(f"koordlet_{gauge}") and f'{MID_CPU}",unit="integer"' in line
            for line in site.metrics().splitlines()
        )

    (lender / "cpu.stat").write_text("garbled")
    eventually(lambda: site.mid() == [None] * 4)
    assert "has no usage_usec" in site.log.read_text()
    (lender / "cpu.stat").write_text("usage_usec 5000\n")
    eventually(lambda: site.mid() == offered)

    site.cluster.kubectl(
        "label",
        "noderesourcetopologies",
        site.node,
        "--overwrite",
        "app.kubernetes.io/managed-by=Koordinator",
    )
    eventually(lambda: site.mid() == [None] * 4 and "nexus_agent_standing_aside 1" in site.metrics())
    site.cluster.kubectl(
        "annotate", "noderesourcetopologies", site.node, "--overwrite", f"{cpusets.POLICY}={{}}"
    )
    eventually(lambda: "standing_aside" in site.log.read_text())
    assert "mid" in server.cli("shards").stdout
    assert site.annotations()[cpusets.POLICY] == "{}"
    site.cluster.kubectl("delete", "noderesourcetopologies", site.node)
    eventually(lambda: site.mid()[0])
    site.agent.send_signal(signal.SIGTERM)
    assert (site.agent.wait(30), site.mid()) == (0, [None] * 4)
