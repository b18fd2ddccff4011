"""A small made-up fleet, and a working day for it."""

import csv
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nexus.placement.amounts import CPU, GPU, MEMORY
from nexus.templates.documents import dump

HOUR = 3600
DAY = 8 * HOUR
STARTUP_SECONDS = 5


def _nodes(name: str, count: int, cpus: int, gpus: int = 0) -> dict[str, object]:
    return {"name": name, "count": count, "allocatable": {CPU: cpus, MEMORY: f"{4 * cpus}Gi", GPU: gpus}}


_FLEET = {
    "shards": [
        {"name": "east", "nodes": [_nodes("gpu", 4, 64, 8), _nodes("cpu", 2, 32)]},
        {"name": "west", "nodes": [_nodes("gpu", 4, 32, 4)]},
        {"name": "south", "nodes": [_nodes("cpu", 4, 32)]},
    ],
    "queues": {"planning": {"weight": 2}, "research": {}, "sweeps": {"maxRunning": 100}},
}


def write(folder: Path, seed: int) -> tuple[Path, Path]:
    """Write the sample, and return the workload's file and the fleet's."""
    workload, fleet = folder / "workload.csv", folder / "fleet.yaml"
    with workload.open("x", newline="") as file:
        table = csv.writer(file)
        table.writerow(
            ("name", "submitted", "algorithm", "queue", "duration", "cpu", "memory", "gpu", "startup")
        )
        for number, (at, algorithm, *rest) in enumerate(sorted(_runs(random.Random(seed))), start=1):
            table.writerow((f"{algorithm}-{number}", round(at), algorithm, *rest))
    with fleet.open("x") as file:
        file.write(dump(_FLEET, is_compact=True))
    return workload, fleet


def _runs(chance: random.Random) -> Iterator[tuple[Any, ...]]:
    def run(algorithm: str, queue: str, at: float, minutes: int, cpus: int, gpus: int = 0) -> tuple[Any, ...]:
        duration = round(60 * minutes * chance.lognormvariate(0, 0.5))
        return at, algorithm, queue, duration, cpus, f"{3 * cpus}Gi", gpus, STARTUP_SECONDS

    for _ in range(300):
        yield run("route", "planning", chance.uniform(0, DAY), 12, chance.choice([4, 8, 16]))
    for _ in range(200):
        gpus = chance.choice([1, 1, 1, 1, 2, 2, 4, 8])
        yield run("train", "research", chance.uniform(0, DAY), 30, 6 * gpus, gpus)
    for hour in (1, 4, 6):
        for row in range(100):
            yield run("scenario", "sweeps", hour * HOUR + row / 10, 10, 4)
