"""Measures durable accepts per second beside a route that does nothing, and the CPU used when idle."""

import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.pipeline.figures import compare, empty_and_loaded
from benchmarks.support.hosts import Host, Installation
from benchmarks.support.load import LOCAL, SLEEPER, Load, apply_load
from benchmarks.support.measuring import cpu_seconds, spread
from tests.support.processes import Daemons, free_ports, is_listening

LOAD_SECONDS = 3
IDLE_SECONDS = 20


def accepts(host: Host, turns: int) -> None:
    (port,), folder = free_ports(1), host.new_folder()
    loads: dict[str, list[Load]] = defaultdict(list)
    accepted_after: dict[str, int] = {}

    def ours(installation: Installation) -> tuple[float, int]:
        server, first = installation.server, installation.last_seq()
        with ThreadPoolExecutor(1) as pool:  # The metrics are scraped once in each turn, under load.
            url = f"{server.url}/algorithm/v1/run/sleeper"
            pending = pool.submit(apply_load, url, installation.token, LOAD_SECONDS, folder)
            time.sleep(LOAD_SECONDS / 2)
            server.http.get("/metrics").raise_for_status()
        loads[server.url].append(load := pending.result())
        if (stored := installation.value(f"SELECT count(*) FROM runs WHERE seq > {first}")) < load.requests:
            sys.exit(f"{load.requests} runs were accepted, but only {stored} are stored.")
        accepted_after[installation.server.url] = first
        return load.per_second, load.requests

    with empty_and_loaded(host, SLEEPER, *LOCAL) as installations, Daemons(folder) as daemons:
        daemons.start("noop", sys.executable, Path(__file__).with_name("noop.py"), port)
        daemons.wait_for("the baseline", lambda: is_listening(port))

        def baseline() -> float:
            # Otherwise the empty installation would soon be a loaded one.
            for each in installations if accepted_after else ():
                each.forget_waiting_runs(accepted_after[each.server.url])
                if host.postgresql:  # Otherwise autovacuum would clean up in the middle of our turn.
                    host.postgresql.execute("VACUUM", database=each.database.writer.url.database)
            url = f"http://127.0.0.1:{port}/noop"
            return apply_load(url, installations[0].token, LOAD_SECONDS, folder).per_second

        compare("Durable accepts a second", "at least 0.55", turns, baseline, ours, installations)
    for name, (_, *timed) in zip(("latency", "loaded"), loads.values(), strict=False):
        p50 = statistics.median(each.p50_ms for each in timed)
        tails = spread(each.p99_ms / each.p50_ms for each in timed)
        print(f"    {name:9} p50 {p50:.1f} ms, and p99 {tails} times that; target: at most 3")


def idle(host: Host, turns: int) -> None:
    with empty_and_loaded(host, SLEEPER, *LOCAL) as installations:
        before = {pid: cpu_seconds(pid) for each in installations for pid in each.pids}
        time.sleep(IDLE_SECONDS)
        print("  Idle CPU of each process; target: under 2% of a core")
        for name, each in zip(("empty", "loaded"), installations, strict=False):
            print(
                f"    {name:9}",
                *(f"{(cpu_seconds(pid) - before[pid]) / IDLE_SECONDS:.1%}" for pid in each.pids),
            )
