"""Usage: train.py WORKLOAD.csv MODEL.json

Fills made-up nodes with the workload's runs, and fits a linear model to the GPUs that stay idle.
"""

import json
import random
import sys
from pathlib import Path

import numpy as np
from idle_gpus import GPU, features

from nexus.simulator.workload import read_workload

EXAMPLES = 20_000
MOST_CPUS, MOST_GPUS = 64, 8
MOST_RUNS = 100


def left_idle(cpus: float, gpus: int, sizes: list[tuple[float, int]], chance: random.Random) -> int:
    """Fill a node with random runs, and return the GPUs that are idle when the first run finds no room."""
    for asked_cpus, asked_gpus in chance.choices(sizes, k=MOST_RUNS):
        if asked_cpus > cpus or asked_gpus > gpus:
            break
        cpus, gpus = cpus - asked_cpus, gpus - asked_gpus
    return gpus


def main(workload: str, model: str) -> None:
    requests = [run.demand.requests for run in read_workload(Path(workload))]
    sizes = [(each.get("cpu", 0) / 1000, each[GPU]) for each in requests if GPU in each]
    if not sizes:
        sys.exit(f"No run in {workload} asks for a GPU, so there is nothing to learn.")
    chance = random.Random(0)
    nodes = [(chance.uniform(0, MOST_CPUS), chance.randint(0, MOST_GPUS)) for _ in range(EXAMPLES)]
    inputs = np.array([features(*node) for node in nodes])
    idle = np.array([left_idle(*node, sizes, chance) for node in nodes])
    half = EXAMPLES // 2
    weights = np.linalg.lstsq(inputs[:half], idle[:half])[0]
    error = np.sqrt(np.mean((inputs[half:] @ weights - idle[half:]) ** 2))
    print(f"Error on unseen nodes: {error:.2f} GPUs. Guessing the mean gives {idle[half:].std():.2f}.")
    Path(model).write_text(json.dumps(weights.tolist()))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
