"""The chart, really installed: Nexus runs in pods, with no credential but those of the chart's accounts."""

import json
import re
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import httpx2
import pytest

from nexus import __version__
from nexus.client import Client
from nexus.placement import cpusets
from tests.clusters.conftest import FETCH, RETURN
from tests.deploy import three_teams, with_agent
from tests.deploy.helm import CHART, helm
from tests.deploy.image import ROOT, load_layers, load_nexus_image
from tests.support.api import Api
from tests.support.cluster.control_plane import kubernetes
from tests.support.cluster.namespace import Namespace, secret
from tests.support.cluster.node import NODE_IP
from tests.support.manifests import template, workgroup
from tests.support.nexus import bearer
from tests.support.processes import eventually, free_ports
from tests.support.programs import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SMALL = {"resources": {"requests": {"cpu": "10m"}}}
VALUES = {
    "image": {"repository": "localhost/nexus", "pullPolicy": "Never"},
    "api": SMALL,
    "worker": SMALL,
}
PINNING = {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0", "authorization": {"mode": "Webhook"}}
WHISPER = 'echo "$NEXUS__SHARD_NAME $PASSWORD" > /tmp/payload'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It has no CRDs until the chart brings them."""
    with kubernetes(with_node=True, with_crds=False, kubelet=PINNING) as cluster:
        cluster.kubectl(
            "create", "clusterrolebinding", "api", "--clusterrole=system:kubelet-api-admin", "--user=test"
        )
        cluster.node.start_services()
        image = f"localhost/nexus:{__version__}"
        cluster.layers = load_nexus_image(cluster.node, image, tmp_path_factory.mktemp("image"))
        yield cluster


@pytest.fixture(scope="module")
def second():
    with kubernetes(with_node=True, with_crds=False) as cluster:
        yield cluster


def add_volume(cluster, name):
    """It stands in for a default storage class."""
    (folder := cluster.kubeconfig.parent / name).mkdir()
    anywhere = {
        "nodeSelectorTerms": [{"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}]
    }
    volume = {
        "capacity": {"storage": "10Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": str(folder)},
    }
    spec = volume | {"nodeAffinity": {"required": anywhere}}
    cluster.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})


class Release(Api, ExitStack):
    def __init__(self, cluster, namespace):
        super().__init__()
        self.cluster = cluster
        self.namespace = Namespace(cluster, namespace)
        self.kubectl = self.namespace.kubectl

    def helm(self, *arguments, values=None):
        try:
            return helm(
                *arguments,
                "--namespace",
                self.namespace.name,
                "--timeout",
                "4m",
                values=values,
                cluster=self.cluster,
            )
        except RuntimeError:
            print(self.kubectl("describe", "pods")[-6000:], self.log)
            raise

    def install(self, values, port):
        self.helm("install", "nexus", CHART, "--wait", values=VALUES | values)
        self.callback(self.helm, "uninstall", "nexus")
        self.cluster.node.publish(port, f"{self.namespace.find('service/nexus')['spec']['clusterIP']}:8080")
        self.token = self.nexus("nexus", "token", "create", "admin", "--role", "operator").strip()
        self.http = self.enter_context(
            httpx2.Client(
                base_url=f"http://127.0.0.1:{port}", headers=bearer(self.token), timeout=120, trust_env=False
            )
        )

    def upgrade(self):
        """It replaces every pod."""
        before = self.pods()
        self.helm(
            "upgrade",
            "nexus",
            CHART,
            "--reset-then-reuse-values",
            "--wait",
            "--set",
            "settings.max-pending=99",
        )
        eventually(lambda: not self.pods() & before, 120)

    def pods(self):
        return set(self.kubectl("get", "pods", "-l", "app.kubernetes.io/name=nexus", "-o", "name").split())

    def nexus(self, deployment, *arguments):
        return self.kubectl("exec", f"deploy/{deployment}", "--", "nexus", *arguments)

    def doubts(self, deployment):
        return [
            each for each in json.loads(self.nexus(deployment, "doctor", "--json")) if each["grade"] != "ok"
        ]

    @property
    def log(self):
        return self.kubectl("logs", "-l", "app.kubernetes.io/name=nexus", "--tail=-1", "--ignore-errors")


def test_the_defaults_give_one_pod_on_a_volume_that_keeps_its_runs_and_keys_through_an_upgrade(
    home, tmp_path
):
    add_volume(home, "disk")
    with Release(home, "single") as nexus:
        nexus.install({}, *free_ports(1))
        nexus.namespace.apply(template("echo", f"{FETCH}; {RETURN}"))
        eventually(lambda: "echo" in nexus.template_names())
        done = nexus.finished(nexus.submit("echo", {"large": "x" * 100_000}))

        assert (done["stage"], done["shard"], len(nexus.pods())) == ("COMPLETED", "standalone", 1)
        assert nexus.doubts("nexus") == []
        assert "/api/v1/runs 401 as expected" in nexus.helm("test", "nexus", "--logs")

        scaled = {
            "database": {"url": "postgresql://a"},
            "redis": {"url": "redis://a"},
            "objectStore": {"url": "s3://a"},
        }
        with pytest.raises(RuntimeError, match="First run: kubectl scale"):
            helm("upgrade", "nexus", CHART, "-n", "single", values=VALUES | scaled, cluster=home)
        nexus.upgrade()

        link = done["resultUri"].removeprefix("http://nexus.single.svc:8080")
        assert eventually(lambda: fetch(nexus, link)).json() == {"large": "x" * 100_000}
        assert nexus.get(done["id"])["stage"] == "COMPLETED"
    assert all(
        nexus.namespace.find(kept) for kept in ("persistentvolumeclaim/nexus", "secret/nexus-signing-keys")
    )


def fetch(nexus, path):
    with suppress(httpx2.TransportError):
        return nexus.http.get(path)


def add_shard(home, cluster, tmp_path):
    """By the manual's own commands. Return the Secret's file."""
    page = (ROOT / "docs/how-to/install.md").read_text(encoding="utf-8")
    (commands,) = [
        block for block in re.findall(r"```sh\n(.*?)```", page, re.DOTALL) if "set-credentials" in block
    ]
    helm("install", "nexus", CHART, "-n", "runs", "--wait", values={"mode": "shard"}, cluster=cluster)
    address = f"https://{home.node.expose(cluster.port)}"
    commands = commands.replace("https://east.example.com", address).replace("-n nexus", "-n runs")
    eventually(
        lambda: cluster.kubectl("-n", "runs", "get", "secret/nexus-token", "-o", "jsonpath={.data.token}")
    )
    run("sh", "-ec", commands, cwd=tmp_path, env=cluster.environment)
    return tmp_path / "shards"


@contextmanager
def submitting(nexus):
    """Yields the ids of the accepted runs. Most are dry, since the node starts only a few pods a second."""
    accepted, stop = [], threading.Event()

    def keep_submitting():
        while not stop.wait(0.05):
            body = {
                "algorithm": "echo",
                "parameters": {"n": len(accepted)},
                "dryRun": len(accepted) % 25 != 0,
            }
            key = {"Idempotency-Key": uuid.uuid4().hex}
            try:
                answer = nexus.http.post("/api/v1/runs", json=body, headers=key)
            except (
                httpx2.TransportError
            ):  # A pod that stops closes its idle connections. Another must be there.
                answer = nexus.http.post("/api/v1/runs", json=body, headers=key)
            assert answer.status_code == 202, answer.text
            accepted.append(answer.json()["id"])

    with ThreadPoolExecutor(1) as pool:
        submitter = pool.submit(keep_submitting)
        try:
            yield accepted
        finally:
            stop.set()
            submitter.result()


def test_scaled_it_runs_on_two_clusters_with_a_synced_secret_and_loses_nothing_in_an_upgrade(
    home, second, postgresql, redis, s3, tmp_path
):
    with (
        postgresql.database() as database_url,
        Release(home, "scaled") as nexus,
    ):
        runs, far_runs, (port,) = Namespace(home, "runs"), Namespace(second, "runs"), free_ports(1)
        nexus.kubectl("label", "namespace", "scaled", "pod-security.kubernetes.io/enforce=restricted")
        nexus.kubectl(
            "create", "secret", "generic", "nexus-shards", "--from-file", add_shard(home, second, tmp_path)
        )
        for each in (postgresql.port, redis.port, urlsplit(s3["AWS_ENDPOINT_URL"]).port):
            home.node.expose(each)
        # One address that leads to the Service from both clusters, as an Ingress would.
        (public_url,) = {f"http://{cluster.node.expose(port)}" for cluster in (home, second)}
        nexus.install(
            {
                "runsNamespace": "runs",
                "publicUrl": public_url,
                "database": {"url": database_url.replace("nexus@127.0.0.1", f"nexus:hunter2@{NODE_IP}")},
                "redis": {"url": redis.url.replace("127.0.0.1", NODE_IP)},
                "objectStore": {
                    "url": "s3://nexus/chart",
                    "endpoint": s3["AWS_ENDPOINT_URL"].replace("127.0.0.1", NODE_IP),
                    "region": s3["AWS_REGION"],
                    "accessKeyId": s3["AWS_ACCESS_KEY_ID"],
                    "secretAccessKey": s3["AWS_SECRET_ACCESS_KEY"],
                },
            },
            port,
        )
        uses_secret = {"mappedEnvironmentVariables": [{"secretRef": {"name": "ledger"}}]}
        runs.apply(secret("ledger", PASSWORD="swordfish"), template("echo", f"{FETCH}; {RETURN}"))
        for shard in ("standalone", "east"):
            whisper = template(
                f"on-{shard}", f"{WHISPER}; {RETURN}", workgroup=shard, runtimeEnvironment=uses_secret
            )
            runs.apply(workgroup(shard, shard), whisper)
        runs.status("on-east", Ready="AlgorithmReady", Synced="Synced")

        results = [nexus.result(nexus.submit(name)) for name in ("on-standalone", "on-east")]
        large = {"rows": "x" * 20_000_000}

        assert results == [b"standalone swordfish\n", b"east swordfish\n"]
        assert far_runs.secret("ledger") == {"PASSWORD": "swordfish"}
        assert (json.loads(nexus.result(nexus.submit("echo", large))) == large) is True
        assert nexus.doubts("nexus-worker") == []
        assert "Succeeded" in nexus.helm("test", "nexus")
        secrets = (
            "hunter2",
            "swordfish",
            "nxt.",
            "nxa.",
            "sig=",
            "[redacted]",
            s3["AWS_SECRET_ACCESS_KEY"],
            "Traceback",
        )
        log = nexus.log
        assert [words for words in secrets if words in log] == [], log

        with submitting(nexus) as accepted:
            nexus.upgrade()

        eventually(lambda: not any(nexus.runs(stage=stage) for stage in ("BUFFERED", "RUNNING")), 180)
        stored = {each["id"]: each for each in nexus.runs(algorithm="echo")}
        assert (len(accepted) > 100, len(stored)) == (True, len(accepted) + 1)
        assert {stored[run_id]["stage"] for run_id in accepted} == {"COMPLETED"}
        launched = list(enumerate(accepted))[::25]
        assert [json.loads(nexus.result(run_id)) for _, run_id in launched] == [{"n": n} for n, _ in launched]


def test_three_teams_share_two_clusters_as_the_manual_says_and_the_examples_run_there(
    home, second, tmp_path, request
):
    # A runner outlives its server, and would keep the CPU that the pinned run of a later test needs.
    request.addfinalizer(lambda: home.kubectl("delete", "jobs", "--all", "-n", "pricing"))
    add_volume(home, "teams")
    request.addfinalizer(lambda: helm("uninstall", "nexus", "-n", "nexus-system", cluster=home))

    output, url, token = three_teams.follow_the_page(home, second, tmp_path)

    print(output)
    for shown in three_teams.SHOWN:
        # A table's columns are as wide as its rows, and a pod of under a second may add no row to the usage.
        pattern = ".*".join(" +".join(map(re.escape, re.split(" +", part))) for part in shown.split("…"))
        assert re.search(pattern, output), shown
    assert "in pricing, routing too" in output
    holders = [
        "get",
        "secrets",
        "-A",
        "--field-selector=metadata.name=warehouse",
        "-o",
        "jsonpath={..namespace}",
    ]
    assert [each.kubectl(*holders) for each in (home, second)] == ["nexus-system pricing", ""]

    layers = [*home.layers, three_teams.examples_layer(tmp_path / "layer")]
    load_layers(home.node, "registry.example.com/nexus-examples:1", layers, "/examples")
    home.kubectl("apply", "-n", "nexus-system", "-f", ROOT / "examples")
    requests = {
        "word-frequency": {"text": "a b a"},
        "prime-factors": {"number": 12},
        "best-routes": {"tries": 1},
    }
    with (
        Client(url, token) as nexus,
        httpx2.Client(base_url=url, headers=bearer(token), trust_env=False) as http,
    ):
        eventually(lambda: len(http.get("/api/v1/templates").json()["items"]) == 6)
        runs = [nexus.submit(*each, queue="pricing") for each in requests.items()]
        words, factors, plan = (each.result(180) for each in runs)
    assert (words, factors, len(plan["routes"]) > 1) == ("a 2\nb 1\n", [2, 2, 3], True)


@pytest.fixture(scope="module")
def beside_agent(home, tmp_path_factory):
    with with_agent.installed(home, VALUES, tmp_path_factory.mktemp("agent")) as server:
        yield server


def test_a_pinned_run_sees_exactly_its_cpus_and_the_report_follows_the_kubelet(home, beside_agent):
    def allocations():
        """By the kubelet's own file, and by the annotation."""
        entries = json.loads((home.node.kubelet_root / "cpu_manager_state").read_text()).get("entries", {})
        reported = json.loads(with_agent.annotations(home)[cpusets.ALLOCATIONS]) or []
        return {uid: ",".join(each.values()) for uid, each in entries.items()}, {
            each["uid"]: each["cpuset"] for each in reported
        }

    assert with_agent.annotations(home)[cpusets.POLICY] == '{"policy":"static","reservedCPUs":"0"}'
    assert allocations() == ({}, {})
    run_id = beside_agent.started(beside_agent.submit("pinned"))["id"]

    (pod,) = home.pods(run_id)
    seen = home.kubectl(
        "exec", pod["metadata"]["name"], "--", "grep", "Cpus_allowed_list", "/proc/1/status"
    ).split()[-1]
    assert (seen.isdecimal(), seen != "0") == (True, True)
    eventually(lambda: allocations() == ({pod["metadata"]["uid"]: seen},) * 2)
    beside_agent.cancel(run_id)
    eventually(lambda: allocations() == ({}, {}))


def test_mid_pods_are_throttled_and_killed_and_the_pod_beside_them_is_untouched(home, beside_agent):
    spinning, ordinary, hungry = (beside_agent.submit(name) for name in ("spinning", "ordinary", "hungry"))

    def cgroup(run_id, file):
        (pod,) = home.pods(beside_agent.started(run_id)["id"])
        path = (
            f"/sys/fs/cgroup/{file.partition('.')[0]}/kubepods/besteffort/pod{pod['metadata']['uid']}/{file}"
        )
        return [int(word) for word in home.node.run("cat", path).split() if word.lstrip("-").isdecimal()]

    error = beside_agent.finished(hungry)["error"]
    assert (error["kind"], "Its memory limit is 32Mi" in error["details"]) == ("out-of-memory", True)
    eventually(lambda: cgroup(spinning, "cpu.stat")[1] >= 10)
    (periods, *_), (nanoseconds,) = cgroup(spinning, "cpu.stat"), cgroup(spinning, "cpuacct.usage")
    assert nanoseconds / 1e9 < 0.02 * periods * 0.1 + 1
    assert [cgroup(spinning, f"cpu.{name}") for name in ("cfs_quota_us", "shares")] == [[2000], [20]]
    assert [cgroup(ordinary, f"cpu.{name}") for name in ("cfs_quota_us", "shares")] == [[-1], [2]]
    assert cgroup(ordinary, "memory.limit_in_bytes")[0] > 2**60
    assert beside_agent.get(ordinary)["stage"] == "RUNNING"
    log = home.kubectl("logs", "daemonset/pinning-nexus-agent")
    assert ("Traceback" in log, "mid_limits" in log, "mid_capacity" in log) == (False, False, False), log
    assert home.kubectl("exec", "daemonset/pinning-nexus-agent", "--", "ls", "/host/kubelet/pods") == ""
