"""Scorers that pack GPUs: the baselines of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023).

One that has `choose_gpu` also picks the device for a part of a GPU, by the room that is left on it.
"""

import math
import random
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field, validate_call

from nexus.placement.amounts import CPU
from nexus.placement.facts import Demand, Node, ShardFacts
from nexus.placement.gpus import (
    WHOLE,
    Devices,
    asked_gpu,
    can_take,
    choices,
    free_gpus,
    kind_of,
    kinds_on,
)

Positive = Annotated[int, Field(gt=0)]


class Random:
    def __init__(self, seed: int | None = None) -> None:
        self._chance = random.Random(seed)

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[int]:
        """Pick one node at random. Its score is random too, or the same shard would win each time."""
        scores = [0] * len(nodes)
        scores[self._chance.randrange(len(nodes))] = self._chance.randint(1, 100)
        return scores

    def choose_gpu(self, demand: Demand, node: Node) -> int:
        return self._chance.choice(choices(free_gpus(node), asked_gpu(demand)))


class NodeByNode:
    reads = ("requests",)

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[int]:
        cpu, gpu = demand.requests.get(CPU, 0), asked_gpu(demand)
        # An extender may be shown a node that seems full, since its view of the pods lags.
        return [
            max(0, min(100, self._score(cpu, gpu, node, devices)))
            if can_take(devices, gpu) and node.is_real
            else 0
            for node in nodes
            for devices in [free_gpus(node)]
        ]

    def _score(self, cpu: int, gpu: int, node: Node, devices: Devices) -> int:
        raise NotImplementedError


class _AgainstLargest(NodeByNode):
    @validate_call
    def __init__(self, cpus: Positive = 128, gpus: Positive = 8) -> None:
        """`cpus` and `gpus` are the size of the largest node."""
        self._cpu, self._gpu = cpus * 1000, gpus * WHOLE


class DotProduct(_AgainstLargest):
    def _score(self, cpu: int, gpu: int, node: Node, devices: Devices) -> int:
        return int(100 * (1 - (node.free(CPU) * cpu / self._cpu**2 + sum(devices) * gpu / self._gpu**2) / 2))


class BestFit(_AgainstLargest):
    def _score(self, cpu: int, gpu: int, node: Node, devices: Devices) -> int:
        return int(100 * (1 - (node.free(CPU) - cpu) / self._cpu / 2 - (sum(devices) - gpu) / self._gpu / 2))


class GpuClustering(_AgainstLargest):
    def _score(self, cpu: int, gpu: int, node: Node, devices: Devices) -> int:
        if not gpu:
            return 0
        kinds = kinds_on(node)
        if kinds and kind_of(gpu) in kinds:
            company = 75 if len(kinds) == 1 else 50
        else:
            company = 25 if kinds == () else 0
        return 25 * (self._gpu - sum(devices)) // self._gpu + company


class GpuPacking(NodeByNode):
    def _score(self, cpu: int, gpu: int, node: Node, devices: Devices) -> int:
        if not gpu:
            return 0
        if devices[0] == WHOLE:
            return 33 - len(devices)
        room = choices(devices, gpu)[0]
        return 50 - math.ceil(gpu / WHOLE) if room == WHOLE else 100 - room // 100
