"""A real Kubernetes control plane, as plain processes: etcd, API server, scheduler and controllers."""

import json
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.support.cluster.api_server import ApiServer
from tests.support.cluster.node import API_SERVICE_IP, NODE_IP, SERVICE_RANGE, Node
from tests.support.processes import Daemons, free_ports
from tests.support.programs import conda, run

PACKAGES = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")] + ["etcd", "runc", "openssl"]
CRDS = Path(__file__).parents[3] / "charts/nexus/crds"
NAMESPACE = "nexus"
_TUNING = {}


def save_cpu():
    """Have later clusters collect garbage less often, and not sync etcd. Benchmarks keep the defaults."""
    _TUNING.update(GOGC="400", ETCD_UNSAFE_NO_FSYNC="true")


@contextmanager
def kubernetes(*, with_node=False, with_crds=True, with_controllers=True, kubelet=None, controller_flags=""):
    """Has our namespace. Without a node, Jobs get pods and those stay unscheduled."""
    if sys.platform != "linux":
        pytest.skip("the Kubernetes servers run only on Linux")
    if with_node:
        Node.require_support()
    programs = conda("kubernetes", *PACKAGES)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cluster-")))
        node = stack.enter_context(Node(folder, programs, kubelet or {}, _TUNING)) if with_node else None
        daemons = (
            node.daemons
            if node
            else stack.enter_context(Daemons(folder, env={"PATH": str(programs), **_TUNING}))
        )
        cluster = TestCluster(programs, daemons, node)
        stack.callback(cluster.api.close)
        cluster.start(with_controllers, controller_flags)
        if with_crds:
            cluster.kubectl("apply", "-f", CRDS)
            cluster.kubectl("wait", "--for=condition=Established", "-f", CRDS)
        yield cluster


class TestCluster:
    __test__ = False

    def __init__(self, programs, daemons, node):
        self.node = node
        self.namespace = NAMESPACE
        self.authority = daemons.folder / "ca.crt"
        self.kubeconfig = daemons.folder / "kubeconfig"
        self.port, self._etcd_port, self._peer_port = free_ports(3)
        self._programs = programs
        self._daemons = daemons
        self.token = secrets.token_hex(16)
        self.api = ApiServer(self.port, self.authority, self.token)

    def kubectl(self, *arguments, stdin=None):
        flags = [
            "--kubeconfig",
            self.kubeconfig,
            "--cache-dir",
            self._daemons.folder / "cache",
            "-n",
            self.namespace,
        ]
        return run(self._programs / "kubectl", *flags, *arguments, input=stdin)

    @property
    def environment(self):
        """For a shell, or another program, that is to act as the cluster's administrator."""
        return {
            "PATH": f"{self._programs}:/usr/bin:/bin",
            "KUBECONFIG": str(self.kubeconfig),
            "HOME": str(self._daemons.folder),
        }

    @property
    def storage_pids(self):
        return [self._daemons.pid(name) for name in ("kube-apiserver", "etcd")]

    def apply(self, *manifests):
        for manifest in manifests:
            self.api.apply(self.namespace, manifest)

    def get(self, path):
        return self.api.call("GET", path)

    def create_namespace(self, name):
        """Create the namespace, and wait until pods can start in it."""
        self.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        for item in ("serviceaccount/default", "configmap/kube-root-ca.crt"):
            self._daemons.wait_for(item, partial(self.api.find, name, item))

    def jobs(self, run_id=None):
        return self._list("/apis/batch/v1", "jobs", run_id)

    def pods(self, run_id=None):
        return self._list("/api/v1", "pods", run_id)

    def of_all_namespaces(self, plural):
        group = "/apis/batch/v1" if plural == "jobs" else "/api/v1"
        return json.loads(self.get(f"{group}/{plural}"))["items"]

    def bring_deadline_forward(self, job):
        """One that is short from the outset would race with the start of the pod on a busy node."""
        self.kubectl("patch", "job", job, "--type=merge", "-p", '{"spec": {"activeDeadlineSeconds": 1}}')

    def evict(self, pod, namespace=None):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{namespace or self.namespace}/pods/{pod}/eviction"
        self.api.call("POST", path, eviction)

    def delete_all_jobs(self, namespace=None):
        within = f"namespaces/{namespace or self.namespace}"
        self.api.call("DELETE", f"/apis/batch/v1/{within}/jobs", {"propagationPolicy": "Background"})
        self.api.call("DELETE", f"/api/v1/{within}/pods", {"gracePeriodSeconds": 0})

    @contextmanager
    def working_in(self, namespace):
        """Create the namespace, and have the other methods use it. It stays: deleting one takes seconds."""
        # A node that this test adds would otherwise run the Jobs that earlier tests left in their namespaces.
        for used in {job["metadata"]["namespace"] for job in self.of_all_namespaces("jobs")}:
            self.delete_all_jobs(used)
        self.create_namespace(namespace)
        self.namespace = namespace
        try:
            yield
        finally:
            self.delete_all_jobs()
            self.namespace = NAMESPACE

    def write_kubeconfig(self, path, port=None, token=None):
        server = f"https://127.0.0.1:{port or self.port}"
        authority = str(self.authority)
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": authority}}],
            "users": [{"name": "test", "user": {"token": token or self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(document))
        return path

    def start(self, with_controllers, controller_flags):
        self._write_credentials()
        self._start_api_server()
        self.api.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE}})
        if not with_controllers:
            return
        common = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0"
        common += " --kube-api-qps=500 --kube-api-burst=1000"
        self._start("kube-scheduler", common)
        self._start(
            "kube-controller-manager",
            f"{common} --root-ca-file=ca.crt --service-account-private-key-file=sa.key"
            f" --flex-volume-plugin-dir=flex {controller_flags}",
        )
        account = f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/default"
        self._daemons.wait_for("the controllers", lambda: self.get(account))
        if self.node:
            self.node.join_cluster(self.get)

    @contextmanager
    def second_scheduler(self, name, configuration):
        """For pods that give it as their `schedulerName`."""
        own = {
            "clientConnection": {"kubeconfig": str(self.kubeconfig)},
            "leaderElection": {"leaderElect": False},
            "profiles": [{"schedulerName": name}],
        }
        (self._daemons.folder / f"{name}.json").write_text(json.dumps(configuration | own))
        with Daemons(self._daemons.folder) as daemons:
            daemons.start(name, self._programs / "kube-scheduler", f"--config={name}.json", "--secure-port=0")
            yield

    def _list(self, group, plural, run_id):
        selector = f"?labelSelector=nexus.runs/run-id%3D{run_id}" if run_id else ""
        return json.loads(self.get(f"{group}/namespaces/{self.namespace}/{plural}{selector}"))["items"]

    def _write_credentials(self):
        request = "req -x509 -nodes -days 30 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        for arguments in (
            f"{request} -subj /CN=test-ca -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
            f"{request} -subj /CN=test -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key"
            " -addext basicConstraints=CA:FALSE"
            f" -addext subjectAltName=IP:127.0.0.1,IP:{NODE_IP},IP:{API_SERVICE_IP}",
            "ecparam -name P-256 -genkey -noout -out sa.key",
        ):
            run(
                self._programs / "openssl",
                *arguments.split(),
                cwd=self._daemons.folder,
                stdin=subprocess.DEVNULL,
            )
        (self._daemons.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.write_kubeconfig(self.kubeconfig)

    def _start_api_server(self):
        etcd, peer = f"http://127.0.0.1:{self._etcd_port}", f"http://127.0.0.1:{self._peer_port}"
        self._start(
            "etcd",
            f"""--data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}
            --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
            --initial-cluster=default={peer}""",
        )
        if self.node:  # Then these addresses are inside the node's own network.
            reach = f"""--bind-address=0.0.0.0 --advertise-address={NODE_IP}
            --kubelet-preferred-address-types=InternalIP
            --kubelet-client-certificate=tls.crt --kubelet-client-key=tls.key"""
            self.node.publish(self.port)
        else:
            reach = "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none"
        self._start(
            "kube-apiserver",
            f"""{reach} --etcd-servers={etcd} --secure-port={self.port}
            --service-cluster-ip-range={SERVICE_RANGE}
            --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv
            --event-ttl=3m --enable-priority-and-fairness=false
            --feature-gates=MutatingAdmissionPolicy=true
            --runtime-config=admissionregistration.k8s.io/v1beta1=true
            --authorization-mode=RBAC --service-account-issuer=https://kubernetes.default.svc
            --service-account-key-file=sa.key --service-account-signing-key-file=sa.key""",
        )
        self._daemons.wait_for("the API server", lambda: self.get("/readyz"))

    def _start(self, program, flags):
        (self.node or self._daemons).start(program, program, *flags.split())
