"""What reading a waiting run costs with 20,000 live attempts, beside the same read with 200.

The two fleets take turns. A turn lasts longer than a snapshot is reused, so its mean includes the recounts.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

from benchmarks.support.databases import KINDS, Databases
from benchmarks.support.dispatcher import Dispatcher, configuration
from benchmarks.support.measuring import ratios, timed
from nexus.runtime.snapshots import SnapshotReader
from nexus.service.reading.explain import Explainer
from nexus.store.queries import runs

SHARDS, QUEUES = 20, 10
FEW = 200
TURN_SECONDS = 2


class Fleet:
    """Every shard is full of Jobs that have yet to start, and one more run waits."""

    def __init__(self, dispatcher: Dispatcher, live: int) -> None:
        for shard in range(SHARDS):
            dispatcher.add_shard(f"shard-{shard}", live // SHARDS)
        queues, size = dispatcher.add_queues(QUEUES), configuration("1", "1Gi")
        dispatcher.add_runs((queues[index % QUEUES], size) for index in range(live // SHARDS * SHARDS + 1))
        while len(waiting := dispatcher.execute("SELECT id FROM runs WHERE lane IS NOT NULL LIMIT 2")) > 1:
            dispatcher.timed_round()
        self._database, self._run_id = dispatcher.database, waiting[0].id
        self._explainer = Explainer(dispatcher.context, SnapshotReader(dispatcher.context))

    def get(self) -> None:
        run = self._database.read(runs.get, self._run_id)
        if not (run and "is full" in str(self._explainer.reasons([run]))):
            sys.exit("The run does not say that it waits for a shard.")

    def why(self) -> None:
        run = self._database.read(runs.get, self._run_id)
        if not (run and self._explainer.why(run).position == 1):
            sys.exit("The run is not first in its queue.")


def take_turn(read: Callable[[], None]) -> list[float]:
    """The seconds that each read of one turn took."""
    seconds, ends_at = [], time.monotonic() + TURN_SECONDS
    while time.monotonic() < ends_at:
        seconds.append(timed(read))
    return seconds


def measure(name: str, reads: list[Callable[[], None]], turns: int) -> None:
    with_few, with_many = zip(*([take_turn(read) for read in reads] for _ in range(turns)), strict=True)
    for label, summary in (("median", statistics.median), ("mean", statistics.mean), ("slowest", max)):
        few, many = ([summary(turn) for turn in each] for each in (with_few, with_many))
        print(
            f"  {name} {label:7} {statistics.median(many) * 1000:6.2f} ms against "
            f"{statistics.median(few) * 1000:.2f} ms, ratio {ratios(many, few)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--live", type=int, default=20_000, help="Attempts in the larger fleet.")
    parser.add_argument("--database", choices=KINDS, action="append")
    arguments = parser.parse_args()
    for kind in arguments.database or KINDS:
        with Databases(kind) as databases:
            fleets = []
            for live in (FEW, arguments.live):
                dispatcher = Dispatcher(databases.new_url(), databases.folder)
                databases.callback(dispatcher.database.close)
                fleets.append(Fleet(dispatcher, live))
            print(f"{kind}: {arguments.live:,} live attempts against {FEW}; target: a ratio of about 1")
            measure("get", [each.get for each in fleets], arguments.turns)
            measure("why", [each.why for each in fleets], arguments.turns)


if __name__ == "__main__":
    main()
