"""`make walk`: the random walk for many more seeds than the tests take, in each of its kinds."""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from nexus.logs import configure_logging
from nexus.store.database import Database
from nexus.store.migrate import upgrade
from tests.support import migrated, servers
from tests.support.pipeline import Clock, Pipeline
from tests.support.receiver import receiver
from tests.support.timings import never_rest
from tests.walk.files_machine import FilesMachine
from tests.walk.machine import SLOTS, Machine
from tests.walk.pool_machine import PoolMachine
from tests.walk.preemption_machine import PreemptionMachine
from tests.walk.schedule_machine import ScheduleMachine

STEPS = 120
KINDS = Machine, PoolMachine, FilesMachine, PreemptionMachine, ScheduleMachine


def walk(database, folder, seed, steps=STEPS, kind=Machine):
    """Return how often each kind of thing happened."""
    with closing(Pipeline(database, folder, SLOTS)) as pipeline, receiver() as hooks:
        machine = kind(pipeline, hooks, seed)
        machine.walk(steps)
        return machine.seen


def walk_afresh(seed, steps=STEPS, url=None, kind=Machine):
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Database(url or migrated.sqlite_file(Path(folder, "nexus.db")), Clock())) as database,
    ):
        upgrade(database)
        return walk(database, Path(folder), seed, steps, kind)


def _try_seed(steps, is_on_postgresql, seed):
    configure_logging("error")
    never_rest()
    try:
        with ExitStack() as stack:
            server = stack.enter_context(servers.postgresql()) if is_on_postgresql else None
            url = server and stack.enter_context(server.database())
            return walk_afresh(seed, steps, url, KINDS[seed % len(KINDS)])
    except Exception:
        print(f"Seed {seed} failed:\n{traceback.format_exc(-3)}", flush=True)
        return Counter(failures=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="The first seed.")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--postgresql", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    with ProcessPoolExecutor() as pool:
        seen = sum(pool.map(partial(_try_seed, options.steps, options.postgresql), seeds), Counter())
    print(f"{options.seeds} walks: {dict(seen)}")
    sys.exit(bool(seen["failures"]))


if __name__ == "__main__":
    main()
