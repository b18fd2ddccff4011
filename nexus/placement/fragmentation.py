"""Scorers that know the workload, and put a pod where it adds least to the GPU that will go to waste."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Annotated

from pydantic import Field, validate_call

from nexus.placement.amounts import CPU
from nexus.placement.facts import Demand, Node
from nexus.placement.gpus import (
    MODEL_LABEL,
    WHOLE,
    Devices,
    Typical,
    after_taking,
    asked_gpu,
    can_take,
    choices,
    free_gpus,
)
from nexus.placement.packers import NodeByNode

Workload = Annotated[Sequence[Typical], Field(min_length=1)]

REMEMBERED_STATES = 100_000


class Descent(NodeByNode):
    """A subclass says how much of a node's GPU it expects to be wasted, in thousandths."""

    SCALE: float = WHOLE  # Waste that falls by this much scores 73, stays the same 50, and rises by it 26.

    def waste(self, cpu: int, devices: Devices, model: str | None) -> float:
        """The expected waste on a node that has those devices and `cpu` millicores free."""
        raise NotImplementedError

    def choose_gpu(self, demand: Demand, node: Node) -> int:
        return self._best(demand.requests.get(CPU, 0), asked_gpu(demand), node, free_gpus(node))[1]

    def _score(self, cpu: int, gpu: int, node: Node, devices: Devices) -> int:
        before = self.waste(node.free(CPU), devices, node.labels.get(MODEL_LABEL))
        loss = self._best(cpu, gpu, node, devices)[0] - before
        return int(100 / (1 + math.exp(min(50, loss / self.SCALE))))

    def _best(self, cpu: int, gpu: int, node: Node, devices: Devices) -> tuple[float, int]:
        """The least waste that placing the pod can leave, and the room on the device that achieves it."""
        left, model = node.free(CPU) - cpu, node.labels.get(MODEL_LABEL)
        if not gpu:
            return self.waste(left, devices, model), 0
        return min(
            (self.waste(left, after_taking(devices, gpu, room), model), room)
            for room in set(choices(devices, gpu))
        )


class FragmentationGradientDescent(Descent):
    """The scorer of Weng et al. Waste is the GPU that the next typical pod could not use."""

    COVERED = 0.95

    @validate_call
    def __init__(self, workload: Workload) -> None:
        self._typical = _most_frequent(workload, self.COVERED)
        self._usable_by_cpu = lru_cache(REMEMBERED_STATES)(self._tabulate)

    def waste(self, cpu: int, devices: Devices, model: str | None) -> float:
        cpus, usable = self._usable_by_cpu(devices, model)
        return sum(devices) - usable[bisect_right(cpus, cpu)]

    def _tabulate(self, devices: Devices, model: str | None) -> tuple[list[int], list[float]]:
        """The CPU that each typical pod needs, and the GPU that those up to it can be expected to use."""
        able = [
            each
            for each in self._typical
            if each.gpu and can_take(devices, each.gpu) and (not each.models or model in each.models)
        ]
        usable = (each.pods * sum(choices(devices, each.gpu)) for each in able)
        return [each.cpu for each in able], list(accumulate(usable, initial=0))


class Thrifty(Descent):
    """Looks past the next pod: waste is what will be left of each device after all that may yet come to it.

    GPU for which the node lacks the workload's usual CPU counts in part. GPU models do not count.
    """

    SCALE = WHOLE / 10
    END = 0.02  # The odds, at each pod, that no more will come.
    STARVED_PART = 0.1

    @validate_call
    def __init__(self, workload: Workload) -> None:
        typical = [each for each in _most_frequent(workload, 1) if each.gpu]
        frequencies: dict[int, float] = defaultdict(float)
        for each in typical:
            frequencies[min(each.gpu, WHOLE)] += each.pods
        self._leftovers = _leftovers(frequencies, self.END * sum(frequencies.values()) or 1)
        cpu = sum(each.cpu * each.pods for each in typical)
        self._gpu_per_cpu = sum(each.gpu * each.pods for each in typical) / cpu if cpu else None

    def waste(self, cpu: int, devices: Devices, model: str | None) -> float:
        leftover = sum(map(self._leftovers.__getitem__, devices))
        starved = sum(devices) - leftover - cpu * self._gpu_per_cpu if self._gpu_per_cpu else 0
        return leftover + self.STARVED_PART * max(0, starved)


def _leftovers(frequencies: Mapping[int, float], end: float) -> list[float]:
    """For each amount of room on a device, how much of it is expected to stay unused in the end.

    The device is assumed to accept only the pods that lower that expectation.
    """
    expected: list[float] = []
    for room in range(WHOLE + 1):
        mean, weight = float(room), end
        for after, frequency in sorted(
            (expected[room - size], frequencies[size]) for size in frequencies if size <= room
        ):
            if after < mean:
                mean, weight = (mean * weight + after * frequency) / (weight + frequency), weight + frequency
        expected.append(mean)
    return expected


def _most_frequent(workload: Iterable[Typical], covered: float) -> list[Typical]:
    """The commonest sizes, which make up `covered` of all pods, by CPU. Their `pods` add up to 1."""
    counts: dict[Typical, float] = defaultdict(float)
    for each in workload:
        if not (each.pods > 0 and each.cpu >= 0 and each.gpu >= 0):
            raise ValueError(f"{each} needs some pods, and no amount below 0")
        counts[each._replace(pods=1)] += each.pods
    ranked = sorted(counts, key=counts.__getitem__, reverse=True)
    totals = list(accumulate(map(counts.__getitem__, ranked)))
    last = bisect_left(totals, covered * totals[-1])
    return sorted(each._replace(pods=counts[each] / totals[last]) for each in ranked[: last + 1])
