"""Submits runs as fast as a server accepts them, with wrk."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.manifests import template
from tests.support.programs import find_or_install, run

CONNECTIONS = 64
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
