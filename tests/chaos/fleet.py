"""Two servers, three workers and two clusters, and the ways in which each can be broken."""

import signal
import time
from contextlib import ExitStack, closing

from nexus.pipeline.membership import LEASE_SECONDS
from tests.support import servers
from tests.support.cluster.control_plane import kubernetes
from tests.support.cluster.stand_in import stand_in_node
from tests.support.installation import Installation
from tests.support.manifests import template, write_manifests
from tests.support.proxy import Proxy

CURL = "curl -fsS --max-time 30 --retry 200 --retry-delay 1 --retry-connrefused"
# Any failure but a refusal is tried again. The line in `served` is the shards' own record of what ran.
FETCH = f"""call() {{ until {CURL} "$@"; do [ $? = 22 ] && exit 99; sleep 1; done; }}
payload=$(call "$NEXUS_PAYLOAD_URL") || exit 99
echo "$NEXUS_RUN_ID $NEXUS_ATTEMPT $JOB_UID" >> served
"""
ENDINGS = {
    "report": 'call -X PUT --data-binary "$payload" "$NEXUS_RESULT_URL"',
    "silent": "exit 0",
    "fatal": "exit 3",
    "linger": "exec sleep 3600",
}
JOB_UID = {"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/controller-uid']"}}


class Fleet(ExitStack):
    def start(self, folder):
        self.served = folder / "served"
        self.served.touch()
        environment = {"environmentVariables": [{"name": "JOB_UID", "valueFrom": JOB_UID}]}
        write_manifests(
            folder / "templates",
            *(
                template(name, FETCH + end, fatal=[3], runtimeEnvironment=environment)
                for name, end in ENDINGS.items()
            ),
        )
        self.clusters, self.proxies = {}, {}
        for name in ("east", "west"):
            self.clusters[name] = cluster = self.enter_context(kubernetes())
            self.enter_context(stand_in_node(cluster, folder))
            self.proxies[name] = self.enter_context(closing(Proxy(cluster.port)))
            cluster.write_kubeconfig(folder / f"shards/{name}.kubeconfig", port=self.proxies[name].port)
        self.postgresql = self.enter_context(servers.postgresql())
        self.redis = self.enter_context(servers.redis())
        self.installation = self.enter_context(Installation(folder, self.postgresql.url(), self.redis.url))
        self.servers = [self.installation.server() for _ in range(2)]
        flags = ["--shards", folder / "shards", "--keep-jobs-seconds", 5, "--max-pending", 50]
        self.workers = [self.installation.worker(*flags) for _ in range(3)]

    def faults(self):
        """Each takes a random generator, and mends what it broke. Those of one list never overlap."""
        return [
            {"kill a worker": _kill(self.workers), "pause a worker past its leases": _pause(self.workers)},
            {"kill a server": _kill(self.servers), "pause a server": _pause(self.servers)},
            {
                "flush Redis": lambda _: self.redis.call("FLUSHALL"),
                "restart Redis": _restart(self.redis),
                "restart PostgreSQL": _restart(self.postgresql),
            },
            {"cut a shard off": self._cut_off, "silence a shard": self._silence},
        ]

    def _cut_off(self, random):
        proxy = self.proxies[random.choice(sorted(self.proxies))]
        proxy.refusing = True
        proxy.cut()
        time.sleep(random.uniform(2, 10))
        proxy.refusing = False

    def _silence(self, random):
        """Requests and replies are held up, and then either delivered late or lost."""
        proxy = self.proxies[random.choice(sorted(self.proxies))]
        proxy.flowing.clear()
        time.sleep(random.uniform(5, 15))
        if random.random() < 0.5:
            proxy.cut()
        proxy.flowing.set()


def _kill(processes):
    def fault(random):
        victim = random.choice(processes)
        victim.stop(signal.SIGKILL)
        time.sleep(random.uniform(0, 3))
        while not _starts(victim):
            time.sleep(1)

    return fault


def _starts(process):
    """One that finds the database down exits, and it is for its service manager to try again."""
    try:
        process.start()
    except AssertionError:
        if "database" not in process.log.splitlines()[-1]:
            raise
        return False
    return True


def _pause(processes):
    def fault(random):
        with random.choice(processes).paused():
            time.sleep(LEASE_SECONDS + random.uniform(3, 8))

    return fault


def _restart(server):
    def fault(random):
        server.crash()
        time.sleep(random.uniform(0, 4))
        server.start()

    return fault
