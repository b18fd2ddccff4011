"""Measures each process's memory under a steady load, with both hosts at once on one real cluster."""

import argparse
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import linear_regression

import psutil

from benchmarks.pipeline.lifetime import echo
from benchmarks.support.hosts import HOSTS, Host, Installation
from benchmarks.support.measuring import peak_rss_megabytes
from tests.support.cluster.control_plane import kubernetes
from tests.support.cluster.stand_in import stand_in_node
from tests.support.manifests import template, workgroup
from tests.support.processes import eventually

ON_CLUSTER, LOCALLY = 1, 4  # These are runs per second, for each host.
MANIFESTS = [
    echo(workgroup="cluster"),
    template("trivial", "true", workgroup="laptop"),
    workgroup("cluster", "east"),
    workgroup("laptop", "local"),
]
FLAGS = ("--local-shard", "local", "--keep-jobs-seconds", 30)
COMPLETED = "SELECT count(*) FROM runs WHERE stage = 'COMPLETED'"


def use_for_a_second(installation: Installation) -> None:
    server = installation.server
    for algorithm, count in (("echo", ON_CLUSTER), ("trivial", LOCALLY)):
        for _ in range(count):
            run_id = server.submit(algorithm)
    server.get(run_id, wait=0.05)
    with server.http.stream("GET", f"/api/v1/runs/{run_id}/events") as events:
        next(events.raise_for_status().iter_lines())
    for path in ("/metrics", "/api/v1/runs"):
        server.http.get(path).raise_for_status()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=30)
    seconds = parser.parse_args().minutes * 60
    with ExitStack() as stack:
        hosts = [stack.enter_context(Host(name)) for name in HOSTS]
        plane = stack.enter_context(kubernetes(with_crds=False))
        stack.enter_context(stand_in_node(plane, hosts[0].new_folder()))
        shards = plane.write_kubeconfig(hosts[0].new_folder() / "east.kubeconfig").parent
        installations = [
            stack.enter_context(host.install(MANIFESTS, "--shards", shards, *FLAGS)) for host in hosts
        ]
        pids = [pid for each in installations for pid in each.pids]
        samples: dict[int, list[float]] = defaultdict(list)
        began = time.monotonic()
        for second in range(seconds):
            time.sleep(max(0, began + second - time.monotonic()))
            for each in installations:
                use_for_a_second(each)
            for pid in pids:
                samples[pid].append(psutil.Process(pid).memory_info().rss / 1e6)
        if (late := time.monotonic() - began - seconds) > 10:
            sys.exit(f"The load fell {late:.0f} s behind, so it was not as stated.")
        runs = seconds * (ON_CLUSTER + LOCALLY)
        eventually(
            lambda: all(each.value(COMPLETED) == runs for each in installations), 120, "all to complete"
        )
        print(f"{runs:,} runs for each host. MB at the half, the end and the peak; growth in the second half")
        for name, pid in zip(("embedded", "server", "worker"), pids, strict=True):
            half = samples[pid][seconds // 2 :]
            hourly = linear_regression(range(len(half)), half).slope * 3600
            peak = peak_rss_megabytes(pid)
            print(f"  {name:9} {half[0]:.0f} {half[-1]:.0f} {peak:.0f}; {hourly:+.1f} MB an hour")
        for host, each in zip(hosts, installations, strict=True):
            print(f"  {host.name}: {each.stored_bytes() / runs:,.0f} bytes of database for each run")


if __name__ == "__main__":
    main()
