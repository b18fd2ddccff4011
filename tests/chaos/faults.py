"""The ways in which the fleet is broken. Each takes a random generator, and mends what it broke."""

import signal
import time
from contextlib import suppress
from functools import partial
from itertools import cycle

import httpx2
import psutil
import psycopg

from nexus.workers.membership import LEASE_SECONDS
from tests.support.cluster.api_server import ApiError
from tests.support.disks import full
from tests.support.processes import eventually

JOB_UID = "batch.kubernetes.io/controller-uid"
OLDEST_LINGERER = """
    SELECT id, number, shard FROM runs JOIN attempts ON run_seq = seq
    WHERE algorithm = 'linger' AND state = 'STARTED' ORDER BY seq LIMIT 1
"""
# A dead machine's Node is mostly deleted at once, as a cloud does. Otherwise it turns NotReady first.
NODE_STAYS_SECONDS = (0, 70, 0)


class Calm(Exception):
    """The trial's faults are over, and this one had found no victim yet."""


class Faults:
    def __init__(self, fleet):
        self._fleet = fleet
        self._node_stays = cycle(NODE_STAYS_SECONDS)
        # Those of one group never overlap.
        self.groups = [
            {
                "kill a worker": partial(_kill, fleet.workers),
                "pause a worker past its leases": partial(_pause, fleet.workers),
            },
            {
                "kill a server": partial(_kill, fleet.servers),
                "pause a server": partial(_pause, fleet.servers),
            },
            {
                "crash PostgreSQL": lambda random: _restart(fleet.primary, random),
                "switch over to the standby": self._switch_over,
                "fill the disk": self._fill_disk,
            },
            {
                "flush Redis": lambda _: fleet.redis.call("FLUSHALL"),
                "restart Redis": partial(_restart, fleet.redis),
                "cut S3 off": partial(_cut_off, [fleet.s3_proxy]),
            },
            {
                "cut a shard off": partial(_cut_off, list(fleet.proxies.values())),
                "silence a shard": self._silence,
                "lose a shard until a run is relaunched": self._lose_shard,
            },
            {
                "drain a shard": self._drain,
                "evict a pod that would exit with 0": self._evict_lingerer,
                "evict any pod": self._evict_any,
                "requeue a run": self._requeue,
                "lose a node": self._lose_node,
            },
            {"kill a runner": self._kill_runner},
        ]

    def _switch_over(self, _):
        fleet = self._fleet
        eventually(lambda: self._ask("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"), 120)
        fleet.primary.stop()
        fleet.standby.execute("SELECT pg_promote()")
        fleet.primary, fleet.standby = fleet.standby, fleet.primary
        fleet.standby.follow(fleet.primary)
        fleet.standby.start()

    def _fill_disk(self, random):
        """PostgreSQL may exit for want of space, and it is for its service manager to start it again."""
        with full(self._fleet.disk):
            time.sleep(random.uniform(5, 15))
        time.sleep(2)
        for server in (self._fleet.primary, self._fleet.standby):
            if server.process.poll() is not None:
                server.start()

    def _silence(self, random):
        """Requests and replies are held up, and then either delivered late or lost."""
        proxy = random.choice(list(self._fleet.proxies.values()))
        proxy.flowing.clear()
        time.sleep(random.uniform(5, 15))
        if random.random() < 0.5:
            proxy.cut()
        proxy.flowing.set()

    def _lose_shard(self, _):
        run_id, number, shard = self._find(lambda: self._ask(OLDEST_LINGERER))[0]
        proxy = self._fleet.proxies[shard]
        proxy.refusing = True
        proxy.cut()
        moved = "SELECT 1 FROM runs WHERE id = %s AND (attempt > %s OR finished_at IS NOT NULL)"
        try:
            eventually(lambda: self._ask(moved, run_id, number), 300, "the run to be relaunched")
        finally:
            proxy.refusing = False

    def _drain(self, random):
        shard = random.choice(sorted(self._fleet.clusters))
        eventually(lambda: self._ask("SELECT 1 FROM shards WHERE name = %s", shard), 300)
        self._fleet.post(random, f"/api/v1/shards/{shard}/drain")
        time.sleep(random.uniform(2, 6))
        self._fleet.post(random, f"/api/v1/shards/{shard}/uncordon")

    def _evict_lingerer(self, _):
        def evict():
            for run_id, _, shard in self._ask(OLDEST_LINGERER) or ():
                return any(self._evict(shard, pod) for pod in self._fleet.clusters[shard].pods(run_id)[-1:])
            return False

        self._find(evict)

    def _evict_any(self, random):
        def evict():
            shard = random.choice(sorted(self._fleet.clusters))
            pods = self._unfinished_pods(shard)
            return sum(self._evict(shard, pod) for pod in random.sample(pods, min(3, len(pods))))

        self._find(evict)

    def _evict(self, shard, pod):
        about = pod["metadata"]
        self._fleet.ended_jobs.add(about["labels"][JOB_UID])
        with suppress(ApiError):  # It has just been deleted.
            self._fleet.clusters[shard].evict(about["name"], about["namespace"])
            return True
        return False

    def _requeue(self, random):
        def requeue():
            for run_id, _, _ in self._ask(OLDEST_LINGERER) or ():
                with suppress(httpx2.TransportError):
                    http = random.choice(self._fleet.servers).http
                    return http.post(f"/api/v1/runs/{run_id}/requeue", json={}, timeout=1).is_success
            return False

        self._find(requeue)

    def _lose_node(self, random):
        """Its pods die unreported. Kubernetes's own collector removes them, a minute after their Node."""
        fleet, shard = self._fleet, random.choice(sorted(self._fleet.clusters))
        node, pods = fleet.node_names[shard], self._unfinished_pods(shard)
        fleet.nodes[shard].close()
        fleet.ended_jobs.update(
            pod["metadata"]["labels"][JOB_UID] for pod in pods + self._unfinished_pods(shard)
        )
        fleet.add_node(shard)
        fleet.calm.wait(next(self._node_stays))
        fleet.clusters[shard].kubectl("delete", "node", node)

    def _kill_runner(self, random):
        def runners():
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, KeyError):
                    if process.cmdline()[-1:] == ["supervisor"]:
                        yield process, process.environ()["JOB_UID"]

        victim, job_uid = random.choice(self._find(lambda: time.sleep(0.5) or list(runners())))
        self._fleet.ended_jobs.add(job_uid)
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))

    def _unfinished_pods(self, shard):
        pods = self._fleet.clusters[shard].of_all_namespaces("pods")
        return [pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]

    def _find(self, victim):
        found = eventually(lambda: victim() or self._fleet.calm.is_set(), 900, "a victim")
        if found is True and self._fleet.calm.is_set():
            raise Calm
        return found

    def _ask(self, statement, *values):
        time.sleep(0.5)
        with suppress(psycopg.OperationalError):
            return self._fleet.installation.query(statement, *values)


def _cut_off(proxies, random):
    proxy = random.choice(proxies)
    proxy.refusing = True
    proxy.cut()
    time.sleep(random.uniform(2, 10))
    proxy.refusing = False


def _kill(processes, random):
    victim = random.choice(processes)
    victim.stop(signal.SIGKILL)
    time.sleep(random.uniform(0, 3))
    while not _starts(victim):
        time.sleep(1)


def _starts(process):
    """One that finds its storage down or full exits, and it is for its service manager to try again."""
    try:
        process.start()
    except AssertionError:
        if not any(word in process.log.splitlines()[-1] for word in ("database", "object store", "space")):
            raise
        return False
    return True


def _pause(processes, random):
    with random.choice(processes).paused():
        time.sleep(LEASE_SECONDS + random.uniform(3, 8))


def _restart(server, random):
    server.crash()
    time.sleep(random.uniform(0, 4))
    server.start()
