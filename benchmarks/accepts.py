"""Measures durable accepts per second beside a route that does nothing, and the CPU used when idle."""

import json
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.figures import compare, empty_and_loaded
from benchmarks.hosts import Host, Installation
from benchmarks.measuring import cpu_seconds, spread
from tests.support.manifests import template
from tests.support.processes import Daemons, free_ports, is_listening
from tests.support.programs import find_or_install, run

CONNECTIONS = 64
LOAD_SECONDS = 3
IDLE_SECONDS = 20
BODY = json.dumps({"algorithmParameters": {f"parameter_{index:02}": "x" * 20 for index in range(25)}})
# The pipeline is on: the first runs fill the local slots, and the rest queue behind them.
SLEEPER = [template("sleeper", "exec sleep 3600")]
LOCAL = ("--local-shard", "local")


@dataclass(frozen=True)
class Load:
    requests: int
    per_second: float
    p50_ms: float
    p99_ms: float


def apply_load(url: str, token: str, seconds: int, folder: Path) -> Load:
    script = folder / "post.lua"
    script.write_text(f"""
        wrk.method, wrk.body, wrk.headers["Content-Type"] = "POST", [[{BODY}]], "application/json"
        wrk.headers["Authorization"] = "Bearer {token}"
        function done(summary, latency)
            local e = summary.errors
            print("figures", summary.requests, summary.duration,
                latency:percentile(50), latency:percentile(99),
                e.connect + e.read + e.write + e.status + e.timeout)
        end
    """)
    output = run(find_or_install("wrk", "wrk"), "-t1", f"-c{CONNECTIONS}", f"-d{seconds}", "-s", script, url)
    requests, microseconds, p50, p99, errors = map(float, output.partition("figures")[2].split())
    if errors:
        sys.exit(f"Requests failed, so the figures would mean nothing:\n{output}")
    return Load(int(requests), requests / microseconds * 1e6, p50 / 1000, p99 / 1000)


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
