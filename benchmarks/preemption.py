"""Measures what preemption gains on a production trace, how soon an urgent run starts, and a round's cost."""

import argparse
import csv
import gc
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path

from msgspec import structs

from benchmarks.support.databases import KINDS, Databases
from benchmarks.support.dispatcher import Dispatcher, configuration
from benchmarks.support.node import server_on_node
from nexus.placement import Demand, Node
from nexus.placement.amounts import GPU
from nexus.placement.defaults import DEFAULT_POLICY
from nexus.simulator.fleet import Fleet
from nexus.simulator.measures import measure
from nexus.simulator.replay import Replay
from nexus.simulator.workload import Arrival
from nexus.store.queries.fleet import nodes
from tests.support.cluster.control_plane import kubernetes
from tests.support.manifests import queue, template, write_manifests
from tests.support.nexus import NEXUS, Server
from tests.support.processes import eventually

URGENT: dict[str, Callable[[int, str], bool]] = {
    "every tenth pod": lambda index, _: index % 10 == 9,
    "latency-sensitive and guaranteed pods": lambda _, qos: qos in ("LS", "Guaranteed"),
}
TRACE_NODE = {"cpu": 128, "memory": "768Gi", GPU: 8}  # This is the trace's largest kind of node.
EXIT_SECONDS = 1
SHARDS, NODES_EACH, RUNS_EACH = 10, 250, 8


def read_trace(path: Path, urgent: str, longest: float) -> list[Arrival]:
    """Leave out the pods that never ran. A part of a GPU counts as a whole one."""
    with path.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["scheduled_time"]]
    runs = []
    for index, row in enumerate(sorted(rows, key=lambda row: int(row["creation_time"]))):
        asked = {
            "cpu": int(row["cpu_milli"]),
            "memory": int(row["memory_mib"]) << 20,
            GPU: int(row["num_gpu"]),
        }
        is_urgent = URGENT[urgent](index, row["qos"])
        demand = Demand(
            {name: each for name, each in asked.items() if each} | {"pods": 1}, is_preemptible=not is_urgent
        )
        duration = min(longest, int(row["deletion_time"]) - int(row["scheduled_time"]))
        runs.append(
            Arrival(row["name"], int(row["creation_time"]), duration, demand, is_urgent, 5, exit_seconds=30)
        )
    return runs


def trace(path: Path, urgent: str, counts: list[int], longest: float) -> None:
    runs = read_trace(path, urgent, longest)
    print(f"{len(runs):,} pods, of which {sum(run.priority for run in runs):,} are urgent: {urgent}")
    for count in counts:
        shard = {"name": "east", "nodes": [{"name": "n", "count": count, "allocatable": TRACE_NODE}]}
        fleet = Fleet.model_validate({"shards": [shard]})
        plain, preempting = (
            measure(runs, Replay(fleet, {}, runs, lambda: DEFAULT_POLICY, seed=1, preempts=preempts).play())
            for preempts in (False, True)
        )
        before, after = (each.wait_by_priority[1].p95 for each in (plain, preempting))
        print(
            f"  {8 * count} GPUs: urgent p95 wait {before:,.0f} s to {after:,.0f} s, "
            f"ratio {before / after:.1f} (target: 10); work lost {preempting.work_lost}% (target: under 5); "
            f"{preempting.preemptions} preemptions; others' p95 wait {plain.wait_by_priority[0].p95:,.0f} s "
            f"to {preempting.wait_by_priority[0].p95:,.0f} s; "
            f"GPU utilisation {plain.utilisation[GPU]}% to {preempting.utilisation[GPU]}%",
            flush=True,
        )


def start(folder: Path, *, is_on_node: bool) -> tuple[float, float]:
    """Return the median seconds to an ordinary start, and to an urgent one without its victim's exit."""
    lingers = f"trap 'sleep {EXIT_SECONDS}; exit 0' TERM; sleep 600 & wait"
    manifests = [
        template("victim", lingers, dispatch={"preemptible": True}),
        template("brief", "sleep 1"),
        queue("default", maxRunning=1),
    ]
    pairs = []
    with ExitStack() as stack:
        if is_on_node:
            cluster = stack.enter_context(kubernetes(with_node=True))
            server = stack.enter_context(server_on_node(cluster, folder, manifests))
        else:
            templates = write_manifests(folder / "templates", *manifests)
            server = stack.enter_context(Server(folder, "--templates", templates, program=NEXUS))

        def seconds_to_start() -> float:
            eventually(lambda: server.http.get("/readyz").is_success)
            run = server.finished(server.submit("brief", priority=1))
            return (
                datetime.fromisoformat(run["startedAt"]) - datetime.fromisoformat(run["receivedAt"])
            ).total_seconds()

        for _ in range(7):
            ordinary = seconds_to_start()
            server.started(victim := server.submit("victim"))
            time.sleep(1)
            pairs.append((ordinary, seconds_to_start() - EXIT_SECONDS))
            server.cancel(victim)
            time.sleep(3)
    return statistics.median(each for each, _ in pairs), statistics.median(each for _, each in pairs)


def fill(dispatcher: Dispatcher) -> None:
    """Fill every node with preemptible runs, and leave one more node free for the plain rounds."""
    size = {"cpu": 1000 * RUNS_EACH, "memory": 1 << 40, "pods": 110}
    empty = [Node(f"node-{index}", size) for index in range(NODES_EACH)]
    for shard in range(SHARDS):
        dispatcher.add_shard(f"shard-{shard}", 100_000, empty)
    dispatcher.add_runs(
        [("default", configuration("1", "1Gi", preemptible=True))] * SHARDS * NODES_EACH * RUNS_EACH
    )
    while dispatcher.execute("SELECT 1 FROM runs WHERE lane IS NOT NULL LIMIT 1"):
        dispatcher.timed_round()
    dispatcher.execute(
        f"UPDATE attempts SET state = 'STARTED', job_uid = 'uid', started_at = {time.time()} - run_seq"
    )
    jobs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, node, run_id in dispatcher.execute(
        "SELECT shard, node, id FROM attempts JOIN runs ON seq = run_seq"
    ):
        jobs[name][node].append(run_id)
    held = {"cpu": 1000 * RUNS_EACH, "memory": RUNS_EACH << 30, "pods": RUNS_EACH}
    for name, by_node in jobs.items():
        full = [Node(node, size, held, held_by_runs=held, jobs=tuple(ids)) for node, ids in by_node.items()]
        dispatcher.database.write(nodes.update, name, full)
    dispatcher.add_shard("spare", 100, [structs.replace(empty[0], allocatable=size | {"cpu": 900})])
    dispatcher.execute("ANALYZE")


def rounds(url: str, folder: Path) -> str:
    dispatcher, pairs = Dispatcher(url, folder), []
    gc.set_threshold(20_000, 20, 20)  # This is what the `nexus` command sets.

    def timed(cpu: str) -> float:
        dispatcher.add_runs([("default", configuration(cpu, "1Gi"))])
        dispatcher.execute("UPDATE runs SET rank = -1 WHERE lane IS NOT NULL")
        time.sleep(1.1)  # Both kinds of round then count the fleet afresh.
        return dispatcher.timed_round()

    with closing(dispatcher.database):
        fill(dispatcher)
        for _ in range(11):
            pairs.append((timed("10m"), timed("2")))
            dispatcher.execute("UPDATE runs SET lane = NULL WHERE lane IS NOT NULL")
            # Otherwise the next run would take the room of these victims.
            dispatcher.execute("UPDATE attempts SET stop_by = NULL WHERE stop_by IS NOT NULL")
        if len(dispatcher.execute("SELECT 1 FROM attempts WHERE preempted_for IS NOT NULL")) != 2 * len(
            pairs
        ):
            sys.exit("Not every round preempted two runs.")
    plain, preempting = (statistics.median(each) for each in zip(*pairs, strict=True))
    ratio = statistics.median(second / first for first, second in pairs)
    return f"plain {plain:.3f} s, preempting {preempting:.3f} s, ratio {ratio:.2f} (target: 2 or less)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--figure", choices=["trace", "start", "round"], action="append")
    parser.add_argument("--trace", type=Path, help="A pod list of Alibaba's cluster-trace-gpu-v2023.")
    parser.add_argument("--nodes", type=int, action="append", help="For the trace. Each has 8 GPUs.")
    parser.add_argument("--longest-hours", type=float, default=24, help="A longer pod is cut to this.")
    arguments = parser.parse_args()
    figures = arguments.figure or ["trace", "start", "round"]
    if "trace" in figures and not arguments.trace:
        print("The production trace is left out, since it needs --trace.")
    for choice in URGENT if "trace" in figures and arguments.trace else ():
        trace(arguments.trace, choice, arguments.nodes or [4, 3, 2], arguments.longest_hours * 3600)
    for is_on_node in (False, True) if "start" in figures else ():
        with tempfile.TemporaryDirectory() as folder:
            ordinary, urgent = start(Path(folder), is_on_node=is_on_node)
        print(
            f"{'A real node' if is_on_node else 'The local shard'}: an ordinary start {ordinary:.3f} s, "
            f"an urgent one {urgent:.3f} s and its victim's exit; "
            f"ratio {urgent / ordinary:.2f} (target: 2 or less)",
            flush=True,
        )
    for kind in KINDS if "round" in figures else ():
        with Databases(kind) as databases:
            figure = rounds(databases.new_url(), databases.folder)
        print(f"A round among 20,000 running attempts, {kind}: {figure}", flush=True)


if __name__ == "__main__":
    main()
