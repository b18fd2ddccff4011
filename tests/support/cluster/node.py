"""A real node (kubelet and containerd) in namespaces and cgroups of its own, with no route out."""

import hashlib
import json
import os
import platform
import secrets
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support.manifests import IMAGE
from tests.support.processes import Daemons, eventually
from tests.support.programs import conda, debian, run

# These exist only inside the node's network namespace, so every cluster can use the same ones.
NODE_IP, POD_RANGE, SERVICE_RANGE, API_SERVICE_IP = "10.200.0.1", "10.244.0.0/24", "10.96.0.0/16", "10.96.0.1"

HERE = Path(__file__).parent


class Node:
    @staticmethod
    def require_support():
        if os.getuid() != 0 or not Path("/sys/fs/cgroup/memory").is_dir():
            pytest.skip("a real Kubernetes node needs root and cgroup v1")

    def __init__(self, folder, kubernetes_programs, kubelet_settings, variables):
        self.kubelet_root = folder / "var/lib/kubelet"
        self._kubelet_settings = kubelet_settings
        self._folder = folder
        self._exposed = set()
        self._debian = debian("node", "containerd", "containernetworking-plugins", "busybox-static")
        search_path = [
            kubernetes_programs,
            self._debian / "usr/bin",
            "/usr/sbin",
            "/usr/bin",
            "/sbin",
            "/bin",
        ]
        self._environment = {"PATH": os.pathsep.join(map(str, search_path)), **variables}
        self._busybox = next(self._debian.glob("**/bin/busybox"))
        self._cgroups = {}
        self.daemons = Daemons(folder, env=self._environment)

    def __enter__(self):
        with ExitStack() as stack:
            stack.callback(self._remove_cgroups)
            self._make_cgroups()
            stack.enter_context(self.daemons)
            namespaces = (
                "--net --mount --uts --ipc --cgroup --pid --kill-child --mount-proc --propagation=private"
            )
            script = [HERE / "node_init.sh", self._busybox, NODE_IP, SERVICE_RANGE, *self._cgroups]
            unshare = self._start_in_cgroups(
                "namespaces", "unshare", *namespaces.split(), "sh", "-e", *script
            )
            self.daemons.wait_for("the node's namespaces", (self._folder / "node.ready").exists)
            self._init = int(Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text())
            # Its end takes every container along, and with them the namespaces and their mounts.
            stack.callback(unshare.wait)
            stack.callback(os.kill, self._init, signal.SIGKILL)
            self._teardown = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._teardown.close()

    def start(self, name, *command):
        return self._start_in_cgroups(name, *self._inside(), *command)

    def run(self, *command):
        return run(*self._inside(), *command, env=self._environment)

    def publish(self, port, target=None):
        """Let this machine reach HOST:PORT inside the node, by default the same port of its loopback."""
        self._relay(port, "self", "127.0.0.1", self._init, target)

    def expose(self, port):
        """Let pods reach a port of this machine's loopback. Return the address that they use."""
        if port not in self._exposed:  # A relay lasts as long as the node, and a later test may get its port.
            self._relay(port, self._init, NODE_IP, "self")
            self._exposed.add(port)
        return f"{NODE_IP}:{port}"

    def join_cluster(self, get):
        self._start_containerd()
        self.load_busybox("localhost/pause:local", ["sleep", "infinity"])
        self.load_busybox("{registry}/{image}:{versionTag}".format(**IMAGE))
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": NODE_IP,
            "authentication": {"x509": {"clientCAFile": "ca.crt"}},
            "authorization": {"mode": "AlwaysAllow"},
            "tlsCertFile": "tls.crt",
            "tlsPrivateKeyFile": "tls.key",
            "resolvConf": "",
            "clusterDNS": [NODE_IP],
            "clusterDomain": "cluster.local",
            "oomScoreAdj": 0,
            "failSwapOn": False,
            "failCgroupV1": False,
            "makeIPTablesUtilChains": False,
            "volumePluginDir": "flex",
            "protectKernelDefaults": True,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }
        (self._folder / "kubelet.json").write_text(json.dumps(kubelet | self._kubelet_settings))
        self.start(
            "kubelet", "kubelet", "--config=kubelet.json", "--kubeconfig=kubeconfig", f"--node-ip={NODE_IP}"
        )
        self.daemons.wait_for(
            "the node",
            lambda: "KubeletReady" in (node := get("/api/v1/nodes/node")) and "NoSchedule" not in node,
        )

    def start_dns(self):
        """CoreDNS alone is enough for the names of a headless Service."""
        if not (corefile := self._folder / "Corefile").exists():
            corefile.write_text(
                f"cluster.local {{\n bind {NODE_IP}\n kubernetes {{\n kubeconfig kubeconfig test\n }}\n}}\n"
            )
            self.start("coredns", conda("coredns", "coredns") / "coredns", "-conf=Corefile")

    def start_services(self):
        """kube-proxy and CoreDNS, which make Services and their names work."""
        libraries = "libnftables1 libnftnl11 libmnl0 libxtables12 libjansson4 libedit2 libbsd0"
        nftables = debian("nftables", "nftables", *libraries.split())
        with_nft = [
            "env",
            f"PATH={nftables}/usr/sbin:{self._environment['PATH']}",
            f"LD_LIBRARY_PATH={nftables}/usr/lib/{platform.machine()}-linux-gnu",
        ]
        self.start_dns()
        # Zero leaves alone the settings of connection tracking, which the machine shares.
        flags = f"""--kubeconfig=kubeconfig --proxy-mode=nftables --cluster-cidr={POD_RANGE} --oom-score-adj=0
            --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0
            --conntrack-tcp-timeout-close-wait=0"""
        self.start("kube-proxy", *with_nft, "kube-proxy", *flags.split())
        self.daemons.wait_for(
            "kube-proxy", lambda: API_SERVICE_IP in run(*self._inside(), *with_nft, "nft", "list", "ruleset")
        )

    def load_busybox(self, name, command=("sh",)):
        with tempfile.TemporaryDirectory(dir=self._folder) as root:
            self.load_image(name, [self.add_busybox(Path(root))], Cmd=command)

    def add_busybox(self, root):
        for folder, mode in ((".", 0o755), ("bin", 0o755), ("tmp", 0o1777)):
            (root / folder).mkdir(exist_ok=True)
            (root / folder).chmod(mode)
        run(shutil.copy(self._busybox, root / "bin"), "--install", root / "bin")
        return root

    def load_image(self, name, layers, **settings):
        """Import an image that has one layer for each folder."""
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            names, digests = [f"{index}.tar" for index in range(len(layers))], []
            for layer, root in zip(names, layers, strict=True):
                run("tar", "-cf", layer, "-C", root, ".", cwd=scratch)
                with Path(scratch, layer).open("rb") as file:
                    digests.append(f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}")
            variables = ["PATH=/usr/local/bin:/usr/bin:/bin", *settings.pop("Env", ())]
            configuration = {
                "os": "linux",
                "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
                "config": {"Env": variables, **settings},
                "rootfs": {"type": "layers", "diff_ids": digests},
            }
            manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": names}]
            Path(scratch, "config.json").write_text(json.dumps(configuration))
            Path(scratch, "manifest.json").write_text(json.dumps(manifest))
            run("tar", "-cf", "image.tar", *names, "config.json", "manifest.json", cwd=scratch)
            importing = ["ctr", "-n", "k8s.io", "images", "import", f"{scratch}/image.tar"]
            run(*self._inside(), *importing, env=self._environment)

    def running_containers(self):
        """Their names, from the runtime itself: a pod can be gone from the API while its container lives."""

        def ctr(*arguments):
            return run(*self._inside(), "ctr", "-n", "k8s.io", *arguments, env=self._environment)

        running = [line.split()[0] for line in ctr("tasks", "list").splitlines() if "RUNNING" in line]
        names = set()
        for container in running:
            with suppress(RuntimeError):  # It has just gone.
                labels = json.loads(ctr("containers", "info", container))["Labels"]
                names.add(labels.get("io.kubernetes.container.name"))
        return names

    def _start_containerd(self):
        routes = {"type": "host-local", "subnet": POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": routes}]}
        (self._folder / "cni").mkdir()
        (self._folder / "cni/pods.conflist").write_text(json.dumps(network))
        (self._folder / "containerd.toml").write_text(f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "localhost/pause:local"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = {{ bin_dir = "{self._debian}/usr/lib/cni", conf_dir = "{self._folder}/cni" }}
        """)
        self.start("containerd", "containerd", "--config=containerd.toml")
        self.daemons.wait_for(
            "containerd", Path(f"/proc/{self._init}/root/run/containerd/containerd.sock").exists
        )

    def _inside(self):
        return ["nsenter", "--target", self._init, "--all", f"--wdns={self._folder}"]

    def _relay(self, port, listening_process, address, target_process, target=None):
        name = f"relay-{address}-{port}"
        self.daemons.start(
            name,
            sys.executable,
            HERE / "relay.py",
            listening_process,
            address,
            target_process,
            port,
            target or f"127.0.0.1:{port}",
        )
        self.daemons.wait_for(name, lambda: "listening" in self.daemons.log(name))

    def _start_in_cgroups(self, name, *command):
        join = "".join(f"echo 0 > '{path}/cgroup.procs'; " for path in self._cgroups.values())
        return self.daemons.start(name, "sh", "-ec", join + 'exec "$@"', "sh", *command)

    def _make_cgroups(self):
        """Below our own. The node's cgroup namespace then sees them as the root."""
        name = f"nexus-test-{secrets.token_hex(4)}"
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, hierarchy, current = line.split(":", 2)
            if hierarchy:
                path = Path("/sys/fs/cgroup", hierarchy.removeprefix("name="), current[1:], name)
                path.mkdir()
                self._cgroups[hierarchy] = path
                for setting in ("cpuset.cpus", "cpuset.mems") if hierarchy == "cpuset" else ():
                    (path / setting).write_text((path.parent / setting).read_text())

    def _remove_cgroups(self):
        def are_gone():
            for top in self._cgroups.values():
                for path, _, _ in os.walk(top, topdown=False):
                    with suppress(OSError):  # Busy until its last process has been reaped.
                        Path(path).rmdir()
            return not any(top.exists() for top in self._cgroups.values())

        eventually(are_gone, what="the node's cgroups to empty")
