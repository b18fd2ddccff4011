"""Measures what each added shard and worker costs, on PostgreSQL with Celery."""

import argparse
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import psutil

from benchmarks.support.hosts import Host, Installation
from benchmarks.support.jobs import LAUNCHED, LIFTED, TEMPLATES
from benchmarks.support.measuring import cpu_seconds
from benchmarks.support.stand_ins import stand_in_shards
from tests.support.cluster.control_plane import kubernetes

SIZES = [(1, 1), (50, 1), (200, 1), (50, 4)]  # Each is a number of shards and of workers.
RUNS = 500
IDLE_SECONDS = 30  # Each watch is opened afresh once in this time.
SETTLING_SECONDS = 6  # The workers need this long to divide the leases.
CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
COLUMNS = (
    "shards  workers  idle: workers  database and Redis  idle MB"
    "  CPU-ms a launch  largest MB  threads  connections"
)


def launch_cost(installation: Installation) -> float:
    launched, before = LAUNCHED.format(installation.last_seq()), installation.cpu_seconds()
    installation.submit_batch("bench", RUNS)
    installation.time_of_last(RUNS, launched)
    return (installation.cpu_seconds() - before) / RUNS * 1000


def measure(host: Host, kubeconfigs: Sequence[Path], workers: int, turns: int) -> None:
    folder = host.new_folder()
    for each in kubeconfigs:
        shutil.copy(each, folder)
    with host.install(TEMPLATES, "--shards", folder, *LIFTED, workers=workers) as installation:
        pids = [each.process.pid for each in installation.workers]

        def used() -> tuple[float, float]:
            return cpu_seconds(*pids), cpu_seconds(*installation.backing, with_children=True)

        time.sleep(SETTLING_SECONDS)
        before = used()
        time.sleep(IDLE_SECONDS)
        ours, backing = ((end - start) / IDLE_SECONDS for start, end in zip(before, used(), strict=True))
        idle_megabytes = max(psutil.Process(pid).memory_info().rss for pid in pids) / 1e6
        _, *costs = [launch_cost(installation) for _ in range(turns + 1)]
        threads = max(psutil.Process(pid).num_threads() for pid in pids)
        print(
            f"{len(kubeconfigs):6} {workers:8} {ours:14.1%} {backing:19.1%} {idle_megabytes:8.0f}",
            f"{median(costs):16.2f}",
            f"{max(installation.peak_megabytes()):11.0f} {threads:8} {installation.value(CONNECTIONS):12}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--size", type=int, nargs=2, action="append", metavar=("SHARDS", "WORKERS"))
    options = parser.parse_args()
    sizes = options.size or SIZES
    print(COLUMNS)
    with (
        Host("celery") as host,
        kubernetes(with_crds=False, with_controllers=False) as plane,
        stand_in_shards(plane, host.new_folder(), max(sizes)[0]) as kubeconfigs,
    ):
        # A real shard's kubeconfig names one authority. Without TLS, each would load all of the system's.
        os.environ["SSL_CERT_FILE"] = str(plane.authority)
        for shards, workers in sizes:
            measure(host, kubeconfigs[:shards], workers, options.turns)


if __name__ == "__main__":
    main()
