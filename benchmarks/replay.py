"""Measures how well a replay predicts reality: runs on a local shard are exported and played again."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support.manifests import queue, template, write_manifests
from tests.support.nexus import NEXUS, Server

SLOTS = 4
SECONDS = (0.5, 1, 2, 4)
QUEUES: dict[str, dict[str, int]] = {"heavy": {"weight": 2}, "light": {}, "capped": {"maxRunning": 1}}


def trial(folder: Path, runs: int, seed: int) -> Any:
    manifests = [template(f"sleep-{index}", f"sleep {each}") for index, each in enumerate(SECONDS)]
    manifests += [queue(name, **spec) for name, spec in QUEUES.items()]
    flags = "--templates", write_manifests(folder / "templates", *manifests), "--local-slots", SLOTS
    chance, ids = random.Random(seed), []
    with Server(folder, *flags, program=NEXUS) as server:
        for _ in range(runs):  # Runs arrive 1.5 times as fast as the slots can take them.
            (name,) = chance.choices(list(QUEUES), [3, 2, 1])
            ids.append(
                server.submit(
                    f"sleep-{chance.randrange(len(SECONDS))}", queue=name, priority=chance.randrange(3)
                )
            )
            time.sleep(chance.expovariate(1.5 * SLOTS * len(SECONDS) / sum(SECONDS)))
        for run_id in ids:
            server.finished(run_id)
        (folder / "day.csv").write_text(server.cli("export").stdout)
        (folder / "fleet.yaml").write_text(server.cli("export", "--fleet").stdout)
        replay = ["simulate", "replay", "day.csv", "--fleet=fleet.yaml", "--policy=default", "--json"]
        return json.loads(server.cli(*replay, cwd=folder).stdout)["default"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=120)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    for seed in range(arguments.turns):
        with tempfile.TemporaryDirectory() as folder:
            found = trial(Path(folder), arguments.runs, seed)
        fidelity = found["fidelity"]
        real, error = fidelity["real_wait"], fidelity["wait_error"]
        print(f"seed {seed}")
        for name, spread in (("real wait", real), ("predicted", found["wait"]), ("error of each", error)):
            print(f"  {name:<14}", *(f"{key} {spread[key]:6.2f} s " for key in ("mean", "p90", "max")))
        print(f"  places off: mean {fidelity['mean_places_off']}, most {fidelity['most_places_off']}")


if __name__ == "__main__":
    main()
