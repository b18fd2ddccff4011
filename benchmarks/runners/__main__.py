"""Measures warm runners beside Ray, Dask, Celery and a process pool, beside Jobs, and over a million runs."""

import argparse
import json
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.runners import workloads
from benchmarks.runners.workloads import WORKERS
from benchmarks.support.hosts import HOSTS, Host, Installation
from benchmarks.support.measuring import (
    cpu_seconds,
    largest_megabytes,
    peak_rss_megabytes,
    ratios,
    spread,
    timed,
)
from benchmarks.support.node import server_on_node
from nexus.client import Client
from tests.support.cluster.control_plane import kubernetes
from tests.support.cluster.python_image import load_python_image
from tests.support.manifests import function, template
from tests.support.nexus import NEXUS, clean_environment
from tests.support.programs import environment_with, find_or_install, run

REQUIREMENTS = Path(__file__).with_name("peers.txt")
TEMPLATES = [
    function(name, f"workloads:{name}", runners={"max": WORKERS}) for name in ("trivial", "spin", "nap")
]
# Each takes a few seconds over this many trivial runs.
COUNTS = {"Nexus": 20_000, "Ray": 5000, "Dask": 2000, "Celery": 1000, "process pool": 10_000}
# Each figure has its title, its digits, its baseline and its target.
FIGURES = {
    "trivial": ("Trivial runs a second", 0, "Ray", "5 embedded, and 3 on Celery"),
    "round-trip": ("One run's round trip, in ms", 2, "Ray", "at most 2"),
    "cpu-bound": ("Share of the cores in CPU-bound runs of 20 ms", 3, "Ray", "at least 1"),
    "mixed": ("Seconds for runs of 1 ms and 2 s, mixed", 2, "process pool", "at most 1.1"),
}
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_IMPORT_WARNING": "1", "C_FORCE_ROOT": "1"}
JOBS, ON_NODE = 20, 20_000
TENTHS = "SELECT max(finished_at) FROM runs WHERE sweep_row BETWEEN {} AND {}"


@contextmanager
def with_runners(host: Host) -> Iterator[tuple[Installation, Client]]:
    with host.install(TEMPLATES, "--local-shard", "local", "--local-slots", WORKERS) as installation:
        shutil.copy(workloads.__file__, installation.server.folder / "templates")
        with Client(installation.server.url, installation.token) as client:
            yield installation, client


def measure_ours(host: Host, names: Sequence[str]) -> dict[str, float]:
    with with_runners(host) as (installation, client):
        figures = workloads.measure(
            lambda name, arguments: client.map(name, ({"x": each} for each in arguments)).results(),
            lambda argument: client.submit("trivial", {"x": argument}).result(),
            COUNTS["Nexus"],
            names,
        )
        installation.server.http.get("/metrics").raise_for_status()
        return figures


def measure_peer(name: str, names: Sequence[str]) -> dict[str, float]:
    python = environment_with("peers", REQUIREMENTS) / "python"
    redis, root = find_or_install("redis-server", "redis-server"), Path(__file__).parents[2]
    command = [
        "unshare",
        "--net",
        "--map-root-user",
        python,
        "-m",
        "benchmarks.runners.peer_driver",
        name,
        COUNTS[name],
    ]
    output = run(*command, redis, *names, cwd=root, env=clean_environment(**QUIET, PYTHONPATH=str(root)))
    return dict(json.loads(output.splitlines()[-1]))


def beside_peers(hosts: Sequence[str], peers: Sequence[str], names: Sequence[str], turns: int) -> None:
    """Each system is started afresh for its turn, and is alone on the machine during it."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(turns):
        for system in (*hosts, *peers):
            with ExitStack() as stack:
                is_ours = system in hosts
                figures = (
                    measure_ours(stack.enter_context(Host(system)), names)
                    if is_ours
                    else measure_peer(system, names)
                )
            for name, value in figures.items():
                found[name][f"Nexus, {system}" if is_ours else system].append(value)
    for name in names:
        title, digits, baseline, target = FIGURES[name]
        print(f"{title}, and the ratio to {baseline}; target: {target}")
        for system, values in found[name].items():
            ratio = ratios(values, found[name][baseline]) if baseline in found[name] else ""
            print(f"  {system:16} {spread(values, digits):28} {ratio}", flush=True)


def on_node(turns: int) -> None:
    with Host("embedded") as host, kubernetes(with_node=True) as cluster:
        folder, image = host.new_folder(), load_python_image(cluster.node, workloads.__file__)
        as_job = template("job", container=image, command="python3 -c", args=["import workloads"])
        pooled = function(
            "pooled", "workloads:trivial", container=image, runners={"max": WORKERS, "idleSeconds": 0}
        )
        with (
            server_on_node(
                cluster, folder, [as_job, pooled], "--auth", "--report-grace-seconds", 0
            ) as server,
            Client(server.url, server.sign_in()) as client,
        ):

            def rate(name: str, count: int) -> float:
                return count / timed(lambda: client.map(name, ({"x": x} for x in range(count))).results())

            _, *rates = [(rate("pooled", ON_NODE), rate("job", JOBS)) for _ in range(turns + 1)]
    ours, theirs = zip(*rates, strict=True)
    print("Short runs a second on a real node, with the start of the pods; target: 100 times a Job for each")
    print(f"  runners {spread(ours, 0)}, Jobs {spread(theirs)}, ratio {ratios(ours, theirs)}", flush=True)


def many(name: str, count: int) -> None:
    """The queue is paused until all are submitted, which would otherwise slow the first tenth."""
    with Host(name) as host, with_runners(host) as (installation, client):
        installation.post("queues/default/pause")
        began, cpu_before = time.time(), [cpu_seconds(pid) for pid in installation.pids]
        sweep = client.map("trivial", ({"x": x} for x in range(count)))
        samples: list[tuple[float, float, float]] = []
        stop, processes = threading.Event(), list(map(psutil.Process, installation.pids))

        def sample() -> None:
            while not stop.wait(0.5):
                below = processes[-1].children(recursive=True)  # The local shard starts the runners.
                samples.append((time.time(), largest_megabytes(processes), largest_megabytes(below)))

        (sampler := threading.Thread(target=sample)).start()
        resumed = time.time()
        installation.post("queues/default/resume")
        try:
            wrong = sum(not 0 <= each.result() < count for each in client.as_completed(sweep))
        finally:
            stop.set()
            sampler.join()
        spent = [cpu_seconds(pid) - before for pid, before in zip(installation.pids, cpu_before, strict=True)]
        spent += [cpu_seconds(*installation.backing, with_children=True)] * bool(installation.backing)
        tenth, seconds = count // 10, time.time() - began
        ends: list[Any] = [
            installation.value(TENTHS.format(row - 1000, row)) for row in (tenth, count - tenth, count)
        ]
        spans = (resumed, ends[0]), (ends[1], ends[2])
        first, last = (tenth / (end - start) for start, end in spans)
        during = [[sizes for at, *sizes in samples if start <= at <= end + 0.5] for start, end in spans]
        (ours, runners), (ours_later, runners_later) = (map(max, zip(*each, strict=True)) for each in during)
        print(f"{name}: {count:,} runs in {seconds:.0f} s, {resumed - began:.0f} s to submit; {wrong} wrong")
        print(
            f"  The first tenth {first:,.0f} a second, the last {last:,.0f}: {last / first:.2f}; target: 0.8"
        )
        print(
            "  CPU-µs a run, in the server, any worker and the rest:",
            *(f"{x / count * 1e6:.0f}" for x in spent),
        )
        print(f"  The database has {installation.stored_bytes() / count:,.0f} bytes for each run")
        print(f"  The largest runner {runners:.0f} MB and then {runners_later:.0f} MB")
        print(f"  The largest process {ours:.0f} MB and then {ours_later:.0f} MB", end="; ")
        print(f"this one, the client, at most {peak_rss_megabytes(psutil.Process().pid):.0f} MB", flush=True)
        command = [NEXUS, "delete", "--sweep", sweep.id, "--url", installation.server.url]
        seconds = timed(lambda: run(*command, env=clean_environment(NEXUS_TOKEN=installation.token)))
        left = installation.value("SELECT count(*) FROM runs WHERE sweep_id IS NOT NULL")
        print(f"  `nexus delete` took {seconds:.0f} s, and left {left} runs", flush=True)


def main() -> None:
    peers = [name for name in COUNTS if name != "Nexus"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", choices=[*FIGURES, "node", "million"], action="append")
    parser.add_argument("--host", choices=HOSTS, action="append")
    parser.add_argument("--peer", choices=peers, nargs="*", default=peers)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--million", type=int, default=1_000_000)
    options = parser.parse_args()
    wanted, hosts = options.figure or [*FIGURES, "node", "million"], options.host or HOSTS
    if names := [name for name in FIGURES if name in wanted]:
        beside_peers(hosts, options.peer, names, options.turns)
    if "node" in wanted:
        on_node(options.turns)
    for name in hosts if "million" in wanted else ():
        many(name, options.million)


if __name__ == "__main__":
    main()
