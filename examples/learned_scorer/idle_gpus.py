"""A scorer that asks a trained model how many of a node's GPUs will be left idle."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from nexus.placement import Demand, Node, ShardFacts

GPU = "nvidia.com/gpu"


def features(cpus: float, gpus: int) -> list[float]:
    """Describe a node by its number of free GPUs, and by how many of them are short of CPU."""
    exactly = [float(gpus == count) for count in range(1, 9)]
    return [*exactly, *(max(0, gpus - cpus / cpus_for_each) for cpus_for_each in (2, 4, 6, 8, 12, 16))]


class FewestIdleGpus:
    reads = ("requests",)

    def __init__(self, model: str) -> None:
        self._weights: list[float] = json.loads(Path(model).read_text())

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[float]:
        cpus, gpus = demand.requests.get("cpu", 0) / 1000, demand.requests.get(GPU, 0)
        scores = []
        for node in nodes:
            free_cpus, free_gpus = node.free("cpu") / 1000, node.free(GPU)
            gain = self._predict(free_cpus, free_gpus) - self._predict(free_cpus - cpus, free_gpus - gpus)
            scores.append(50 + 50 * math.tanh(gain))
        return scores

    def _predict(self, cpus: float, gpus: int) -> float:
        return sum(weight * value for weight, value in zip(self._weights, features(cpus, gpus), strict=True))
