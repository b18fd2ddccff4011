"""Measures runs placed per second over 5,000 nodes, beside the Jobs that a real API server accepts.

The two take turns, so that a busy machine slows both.
"""

import argparse
import json
import statistics
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from random import Random

from benchmarks.support.databases import folder_on_disk
from benchmarks.support.dispatcher import Dispatcher, configuration
from benchmarks.support.jobs import jobs_like_ours
from nexus.kube.cluster import Cluster
from nexus.placement import Demand, Node, Taint
from nexus.store.queries.fleet import nodes
from nexus.templates.configuration import Configuration
from tests.support.cluster.control_plane import NAMESPACE, kubernetes

SHARDS, NODES_EACH, QUEUES = 20, 250, 10
MAX_PENDING = 100
CALLERS = 16
MAX_TURN_SECONDS = 120

WORKLOADS: dict[str, Callable[[int], Configuration]] = {
    "one size": lambda _: configuration("1", "2Gi"),
    "20 sizes": lambda index: configuration(str(1 + index % 4), f"{1 + index % 5}Gi"),
    "no two alike": lambda index: configuration("1", f"{1024 + index}Mi", is_overridden=True),
}


class Fleet:
    def __init__(self, folder: Path, workload: Callable[[int], Configuration], runs: int) -> None:
        self.dispatcher, random = Dispatcher(f"sqlite:///{folder}/{uuid.uuid4()}.db", folder), Random(1)
        self._nodes = {
            f"shard-{shard}": {f"node-{index}": _node(f"node-{index}", random) for index in range(NODES_EACH)}
            for shard in range(SHARDS)
        }
        for shard, by_name in self._nodes.items():
            self.dispatcher.add_shard(shard, MAX_PENDING, list(by_name.values()))
        queues = self.dispatcher.add_queues(QUEUES)
        self.dispatcher.add_runs((random.choice(queues), workload(index)) for index in range(runs))

    def placed_per_second(self, at_least: int) -> float:
        placed, seconds = 0, 0.0
        while placed < at_least:
            seconds += self.dispatcher.timed_round()
            placed += self._bind()
            if seconds > MAX_TURN_SECONDS:
                sys.exit(f"Only {placed} runs were placed in {seconds:.0f} s.")
        return placed / seconds

    def _bind(self) -> int:
        """Start the assigned runs and update their nodes, as workers would. Return how many there were."""
        started = self.dispatcher.execute(
            "UPDATE attempts SET state = 'STARTED', job_uid = '', started_at = 0 WHERE state = 'ASSIGNED' "
            "RETURNING shard, node, requests"
        )
        if not all(row.node for row in started):
            sys.exit("A round placed a run on no node.")
        changed: dict[str, dict[str, Node]] = defaultdict(dict)
        for shard, name, requests in started:
            node = self._nodes[shard][name].with_run(Demand(json.loads(requests)))
            self._nodes[shard][name] = changed[shard][name] = node
            if any(node.free(resource) < 0 for resource in node.requested):
                sys.exit(f"{name} of {shard} was given more than it has.")
        for shard, by_name in changed.items():
            self.dispatcher.database.write(nodes.update, shard, list(by_name.values()))
        return len(started)


def _node(name: str, random: Random) -> Node:
    cpus, taken = random.choice([16, 32, 64]), random.uniform(0, 0.6)
    return Node(
        name,
        {"cpu": cpus * 1000, "memory": cpus << 32, "pods": 110},
        {"cpu": int(cpus * 1000 * taken), "memory": int((cpus << 32) * random.uniform(0, 0.6)), "pods": 10},
        {"kubernetes.io/hostname": name, **{f"label-{index}": "value" for index in range(12)}},
        taints=(Taint("dedicated", "NoSchedule"),) * (random.random() < 0.1),
    )


def jobs_per_second(api: Cluster, count: int) -> float:
    jobs = jobs_like_ours(count)
    with ThreadPoolExecutor(CALLERS) as pool:
        began = time.perf_counter()
        list(
            pool.map(
                lambda job: api.call("POST", f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs", body=job), jobs
            )
        )
        return count / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--runs", type=int, default=1000, help="In each turn.")
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    arguments = parser.parse_args()
    print(f"{SHARDS} shards of {NODES_EACH} nodes, SQLite, medians of {arguments.turns} turns")
    with (
        folder_on_disk() as folder,
        kubernetes(with_crds=False, with_controllers=False) as plane,
        closing(Cluster(plane.kubeconfig)) as api,
    ):
        for name in arguments.workload or WORKLOADS:
            fleet = Fleet(folder, WORKLOADS[name], arguments.turns * (arguments.runs + 500))
            pairs = [
                (
                    fleet.placed_per_second(arguments.runs),
                    jobs_per_second(api, arguments.runs),
                )
                for _ in range(arguments.turns)
            ]
            fleet.dispatcher.database.close()
            ours, theirs = (statistics.median(each) for each in zip(*pairs, strict=True))
            ratios = [placed / accepted for placed, accepted in pairs]
            print(
                f"  {name:13} {ours:,.0f} placed/s, {theirs:,.0f} Jobs accepted/s, "
                f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
                "target: above 1",
                flush=True,
            )


if __name__ == "__main__":
    main()
