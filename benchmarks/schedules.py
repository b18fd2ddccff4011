"""Measures what 10,000 schedules cost an idle server, and how soon a tick is submitted."""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from typing import Any

from benchmarks.support.hosts import HOSTS, Host, Installation
from benchmarks.support.load import LOCAL
from benchmarks.support.measuring import spread
from tests.support.manifests import queue, schedule, template
from tests.support.processes import eventually

MANIFESTS = [template("noop"), queue("held")]
NEVER = "0 0 29 2 *"


def create(site: Installation, names: Sequence[str], cron: str) -> None:
    definition = {"algorithm": "noop", "cron": cron, "queue": "held", "overlap": "allow"}

    def put(name: str) -> None:
        site.server.http.put(f"/api/v1/schedules/{name}", json=definition).raise_for_status()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, names))


def has_schedules(site: Installation, count: int) -> bool:
    return bool(site.value("SELECT count(*) FROM schedules") == count)


def idle_shares(sites: Sequence[Installation], seconds: float) -> list[float]:
    """The sites are measured over the same period, with their databases."""
    before = [each.cpu_seconds() for each in sites]
    time.sleep(seconds)
    return [
        100 * (each.cpu_seconds() - earlier) / seconds for each, earlier in zip(sites, before, strict=True)
    ]


def delay(prefix: str, count: int, site: Installation) -> float:
    """Return how long after their common tick the runs were stored, by polling for the last of them."""
    create(site, [f"{prefix}-{number}" for number in range(count)], "* * * * *")
    tick = (time.time() // 60 + 1) * 60
    time.sleep(tick - time.time())

    def submitted() -> Any:
        found = site.server.http.get(
            "/api/v1/runs", params={"schedule": f"{prefix}-{count - 1}", "limit": 1}
        ).json()["items"]
        return found and datetime.fromisoformat(found[0]["scheduledTime"]).timestamp() == tick

    eventually(submitted)
    return time.time() - tick


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=10, help="The length of each of the three turns.")
    options = parser.parse_args()
    names = [f"leap-{number}" for number in range(options.schedules)]
    manifests = [schedule(name, "noop", NEVER) for name in names]
    with ExitStack() as stack:
        sites = {}
        for name in HOSTS:
            host = stack.enter_context(Host(name))
            for source, more in (("none", []), ("the API", []), ("a file each", manifests)):
                sites[name, source] = stack.enter_context(host.install([*MANIFESTS, *more], *LOCAL))
            sites[name, "the API"].post("queues/held/pause")
            create(sites[name, "the API"], names, NEVER)
            eventually(partial(has_schedules, sites[name, "a file each"], len(names)), 600)
        shares = [idle_shares(list(sites.values()), options.seconds) for _ in range(3)]
        turns = [dict(zip(sites, each, strict=True)) for each in shares]
        for name, source in sites:
            share = spread(turn[name, source] for turn in turns)
            rise = spread(turn[name, source] - turn[name, "none"] for turn in turns)
            print(f"{name}, schedules from {source}: {share}% of a core, a rise of {rise}")
        with ThreadPoolExecutor(len(HOSTS)) as pool:
            for count in (1, 200):
                measure = partial(delay, f"due{count}", count)
                measured = pool.map(measure, [sites[name, "the API"] for name in HOSTS])
                for name, seconds in zip(HOSTS, measured, strict=True):
                    print(f"{name}: {count} ticks at one time were stored after {seconds:.2f} s")


if __name__ == "__main__":
    main()
