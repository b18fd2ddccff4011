"""Measures what a decision round costs with 1,000,000 runs waiting, beside the same round with 10,000.

Each backlog has a process of its own, and the two take turns. It needs Linux.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache
from pathlib import Path

from benchmarks.support.databases import KINDS, Databases
from benchmarks.support.dispatcher import Dispatcher, configuration
from benchmarks.support.measuring import peak_rss_megabytes

QUEUES = 100
FREE_PLACES = 100
BACKLOGS = (10_000, 1_000_000)


def fill(url: str, folder: Path, backlog: int) -> None:
    dispatcher = Dispatcher(url, folder)
    with closing(dispatcher.database):
        names, sizes = dispatcher.add_queues(QUEUES), [configuration(cpu, "1Gi") for cpu in ("1", "4")]
        dispatcher.add_shard("shard", FREE_PLACES)
        dispatcher.add_runs((names[index % QUEUES], sizes[index // QUEUES % 2]) for index in range(backlog))


dispatcher_of = cache(Dispatcher)


def take_round(url: str, folder: Path) -> tuple[float, float]:
    """Run one round. Return the seconds that it took, and the process's peak RSS so far."""
    dispatcher = dispatcher_of(url, folder)
    seconds = dispatcher.timed_round()
    ended = dispatcher.execute("UPDATE attempts SET state = 'REMOVED' WHERE state = 'ASSIGNED' RETURNING 1")
    if len(ended) != FREE_PLACES:
        sys.exit(f"A round placed {len(ended)} runs, and not {FREE_PLACES}.")
    return seconds, peak_rss_megabytes(os.getpid())


def measure(urls: list[str], folder: Path, rounds: int) -> list[str]:
    for url, backlog in zip(urls, BACKLOGS, strict=True):
        fill(url, folder, backlog)
    afresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, afresh) as one, ProcessPoolExecutor(1, afresh) as other:
        pairs = [
            (
                one.submit(take_round, urls[0], folder).result(),
                other.submit(take_round, urls[1], folder).result(),
            )
            for _ in range(rounds)
        ]
    ratios = [long[0] / short[0] for short, long in pairs]
    quartiles = statistics.quantiles(ratios)
    return [
        *(
            f"{backlog:>9,} waiting  {statistics.median(seconds for seconds, _ in taken) * 1000:.1f} ms "
            f"a round, peak RSS {taken[-1][1]:.0f} MB"
            for backlog, taken in zip(BACKLOGS, zip(*pairs, strict=True), strict=True)
        ),
        f"ratio              {quartiles[1]:.2f} (quartiles {quartiles[0]:.2f} and {quartiles[2]:.2f}); "
        "target: 2 or less",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30, choices=range(2, 51), metavar="2..50")
    parser.add_argument("--database", choices=KINDS, action="append")
    arguments = parser.parse_args()
    for kind in arguments.database or KINDS:
        with Databases(kind) as databases:
            urls = [databases.new_url() for _ in BACKLOGS]
            print(f"{kind}: {QUEUES} queues, {FREE_PLACES} runs placed in each of {arguments.rounds} rounds")
            for line in measure(urls, databases.folder, arguments.rounds):
                print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
