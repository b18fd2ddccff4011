"""Pod templates and queues' namespaces. The originals are in a cluster without nodes."""

import json
import uuid
from contextlib import ExitStack

import pytest

from tests.clusters.conftest import ENFORCE
from tests.deploy.helm import CHART, helm
from tests.deploy.test_reserved import REFUSAL
from tests.monitoring.test_doctor import doctor
from tests.support.cluster.api_server import FIELD_MANAGER
from tests.support.cluster.namespace import Namespace, config_map, secret
from tests.support.manifests import CONFINED, RESTRICTED, asking, queue, template, workgroup
from tests.support.nexus import Server
from tests.support.processes import eventually, free_ports

BUSYBOX = {"image": "localhost/busybox:local", **CONFINED}
USES_SECRET = {"mappedEnvironmentVariables": [{"secretRef": {"name": "warehouse"}}]}


def reporting(name, script, **spec):
    return template(name, f'wget -qO /dev/null --post-data "$({script})" "$NEXUS_RESULT_URL"', **spec)


class Fleet(ExitStack):
    """Nexus has only the rights that the chart grants, and every namespace enforces `restricted`."""

    def __init__(self, control_plane, cluster, folder):
        super().__init__()
        self.folder, name = folder, f"teams-{uuid.uuid4().hex[:8]}"
        self.home, self.east = Namespace(control_plane, name), Namespace(cluster, name)
        self.pricing, self.routing = (Namespace(cluster, f"{name}-{each}") for each in ("pricing", "routing"))
        for each in (self.east, self.pricing, self.routing):
            cluster.kubectl("label", "namespace", each.name, f"{ENFORCE}=restricted")
            self.callback(each.kubectl, "delete", "jobs", "--all", "--wait=false")
        self.home.apply(
            workgroup("confined", "east", podTemplate=RESTRICTED),
            queue("pricing", namespace=self.pricing.name, workgroups=["confined"]),
            queue("routing", namespace=self.routing.name, workgroups=["confined"]),
        )
        self.flags = [
            "--kubeconfig",
            control_plane.kubeconfig,
            "--shards",
            folder / "shards",
            "--namespace",
            name,
        ]

    def grant(self, *spaces):
        values = {"mode": "shard", "queueNamespaces": [each.name for each in spaces]}
        release = ["nexus", CHART, "-n", self.east.name, "--skip-crds"]
        helm("upgrade", "--install", *release, values=values, cluster=self.east.cluster)

    def start(self, *manifests):
        self.home.apply(*manifests)
        cluster, (port,) = self.east.cluster, free_ports(1)
        token = self.east.kubectl("create", "token", "nexus-shard").strip()
        cluster.write_kubeconfig(self.folder / "shards/east.kubeconfig", token=token)
        public_url = f"http://{cluster.node.expose(port)}"
        server = self.enter_context(Server(self.folder, *self.flags, "--public-url", public_url, port=port))
        eventually(lambda: server.http.get("/readyz").is_success)
        return server

    def doctor(self, server):
        """It would otherwise call the server's public URL, which is only for pods."""
        return doctor(*self.flags, "--data", server.data, "--public-url", server.url)


@pytest.fixture
def fleet(control_plane, cluster, tmp_path):
    with Fleet(control_plane, cluster, tmp_path) as fleet:
        yield fleet
    assert [
        words for words in ("Traceback", "swordfish") if words in (tmp_path / "server.log").read_text()
    ] == []


def test_a_pod_has_its_init_container_sidecar_and_volumes_and_is_counted_with_them(fleet):
    shm = {"name": "shm", "mountPath": "/dev/shm"}
    prepare = {"name": "prepare", "command": ["sh", "-c", "echo $GREETING > /dev/shm/index.html"], **BUSYBOX}
    prepare |= {"volumeMounts": [shm], "envFrom": [{"configMapRef": {"name": "greeting"}}]}
    serve = {
        "name": "serve",
        "command": ["sh", "-c", "trap 'exit 3' TERM; httpd -p 8000 -h /dev/shm; sleep 600 & wait"],
    }
    serve |= {
        "restartPolicy": "Always",
        "volumeMounts": [shm],
        "resources": asking("100m", "16Mi"),
        **BUSYBOX,
    }
    pod = {
        "initContainers": [prepare, serve],
        "containers": [{"name": "algorithm", "volumeMounts": [shm]}],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "100Mi"}}],
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "imagePullSecrets": [{"name": "login"}],
    }
    failing = {
        "initContainers": [{"name": "prepare", "command": ["sh", "-c", "echo no data; exit 4"], **BUSYBOX}]
    }
    stealing = {
        "volumes": [
            {"name": "a", "projected": {"sources": [{"secret": {"name": "nexus-token", "optional": True}}]}}
        ]
    }
    script = "until wget -qO- 127.0.0.1:8000; do sleep 1; done; sleep 2; id -u; "
    script += "df -m /dev/shm | awk 'NR > 1 {print $2}'"

    mounting = {"name": "algorithm", "volumeMounts": [{"name": "a", "mountPath": "/a"}]}

    def using(spec, **more):
        return {"workgroup": "confined", "dispatch": {"podTemplate": {"spec": spec}, **more}}

    fleet.grant(fleet.pricing, fleet.routing)
    server = fleet.start(
        config_map("greeting", GREETING="hello"),
        secret("login", "kubernetes.io/dockerconfigjson", **{".dockerconfigjson": "{}"}),
        reporting("whole", script, computeResources=asking("100m", "200Mi"), **using(pod, queue="pricing")),
        template("failing", **using(failing)),
        template("stealing", **using(stealing)),
        template(
            "unmountable",
            **using({"volumes": [{"name": "a", "csi": {"driver": "absent"}}], "containers": [mounting]}),
        ),
        template("misplaced", **using({"nodeSelector": {"disk": "ssd"}})),
    )
    whole, failed, stolen = map(server.submit, ("whole", "failing", "stealing"))

    assert server.result(whole).split() == [b"hello", b"1000", b"100"]
    labels = fleet.pricing.find(f"job/{whole}")["spec"]["template"]["metadata"]["labels"]
    assert (labels["nexus.runs/queue"], labels["nexus.runs/algorithm"]) == ("pricing", "whole")
    assert (fleet.pricing.secret("login"), fleet.east.secret("login")) == ({".dockerconfigjson": "{}"}, None)
    error = server.finished(failed)["error"]
    assert (error["cause"], "Init container prepare" in error["details"]) == ("no data", True)
    assert REFUSAL in server.finished(stolen)["error"]["details"]
    server.reason_mentions(server.submit("misplaced"), "selector")
    server.reason_mentions(server.submit("unmountable"), "FailedMount")
    eventually(lambda: server.get(whole)["attempts"][0]["endedAt"])
    used = {each["algorithm"]: each for each in server.http.get("/api/v1/usage?by=algorithm").json()["items"]}
    assert used["whole"]["podHours"] * 3600 >= 2
    assert used["whole"]["cpuHours"] == pytest.approx(0.2 * used["whole"]["podHours"], abs=1e-6)


def test_a_queues_secret_reaches_only_its_namespace_and_a_namespace_without_rights_holds_up_only_its_queue(
    fleet,
):
    fleet.grant(fleet.pricing)
    server = fleet.start(
        secret("warehouse", PASSWORD="swordfish"),
        reporting(
            "price", "echo $PASSWORD", runtimeEnvironment=USES_SECRET, dispatch={"queues": ["pricing"]}
        ),
        reporting("hello", "echo hello; echo said >&2"),
        template("hold", "exec sleep 600"),
    )
    spaces = (fleet.pricing, fleet.routing, fleet.east)
    waiting = server.submit("hello", queue="routing")

    assert server.result(server.submit("price", queue="pricing")) == b"swordfish"
    assert [bool(each.secret("warehouse")) for each in spaces] == [True, False, False]
    fleet.home.status("price", Ready="AlgorithmReady", Synced="Synced")
    fleet.home.status("hello", Ready="AlgorithmReady", Synced="Synced")
    server.reason_mentions(waiting, fleet.routing.name)
    faults = fleet.doctor(server)["shard east"]
    assert (fleet.routing.name in faults, fleet.pricing.name in faults, "queueNamespaces" in faults) == (
        True,
        False,
        True,
    )

    fleet.grant(fleet.pricing, fleet.routing)
    assert (server.result(waiting), server.logs(waiting)) == (b"hello", "said\n")
    assert "shard east" not in fleet.doctor(server)

    held = server.started(server.submit("hold", queue="routing"))["id"]
    fleet.home.apply(queue("routing", workgroups=["confined"]))
    fleet.home.kubectl("delete", "nexusalgorithmtemplate/price")
    eventually(lambda: not fleet.pricing.secret("warehouse"))
    server.stop(), server.start()
    assert server.result(moved := server.submit("hello", queue="routing")) == b"hello"
    assert [bool(each.find(f"job/{moved}")) for each in spaces] == [False, False, True]
    assert server.get(held)["stage"] == "RUNNING"
    server.cancel(held)
    eventually(lambda: not fleet.routing.find(f"job/{held}"))
    edit = json.loads(server.cli("changes", "--name", "routing", "--json").stdout)[0]
    assert (edit["by"], edit["fields"]) == (
        f"kubernetes:{FIELD_MANAGER}",
        [{"field": "namespace", "old": fleet.routing.name, "new": None}],
    )
