"""The experiment of Weng et al. (USENIX ATC 2023): pods come until they ask for 130% of the GPUs."""

import random
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from nexus.errors import InvalidRequest, NexusError
from nexus.placement import Demand, Node, ShardFacts, gpus
from nexus.placement.defaults import REQUIRED_FILTERS
from nexus.placement.engine import Engine
from nexus.placement.plugins import Enabled, Policy
from nexus.plugins.checks import Checked
from nexus.simulator.policies import Candidate, typical_of

INFLATION_PERCENT = 130
MAX_ARRIVALS = 1_000_000
REMEMBERED_NODES = 2_000_000

_CLUSTER = ShardFacts("cluster")


class Trial(Struct):
    seed: int
    gpu_allocation: float
    gpu_allocation_at_100: float
    pods_placed: int
    pods_dropped: int


class Summary(Struct):
    """The summary of a policy's trials. Allocations are in percent of the cluster's GPUs."""

    gpu_allocation: float
    gpu_allocation_at_100: float
    standard_deviation: float | None
    lowest: float
    highest: float
    trials: list[Trial]

    @classmethod
    def of(cls, trials: list[Trial]) -> "Summary":
        finals = [each.gpu_allocation for each in trials]
        return cls(
            round(statistics.mean(finals), 3),
            round(statistics.mean(each.gpu_allocation_at_100 for each in trials), 3),
            round(statistics.stdev(finals), 3) if len(finals) > 1 else None,
            min(finals),
            max(finals),
            trials,
        )


class Experiment:
    def __init__(self, nodes: Sequence[Node], pods: Sequence[Demand]) -> None:
        self._nodes, self._pods = nodes, pods
        self._capacity = sum(sum(gpus.free_gpus(node)) for node in nodes)
        self.workload = typical_of(pods)
        asked = sum(map(gpus.asked_gpu, pods))
        if not (self._capacity and asked):
            raise InvalidRequest(
                f"There is nothing to pack: no {'pod asks for' if self._capacity else 'node has'} a GPU."
            )
        if self._capacity * INFLATION_PERCENT / 100 / asked * len(pods) > MAX_ARRIVALS:
            raise InvalidRequest(f"It would take over {MAX_ARRIVALS:,} of these pods to fill those nodes.")

    def misfits(self) -> int:
        """Return how many of the pods no node could take even when empty."""
        kinds = list(
            {msgspec.json.encode([node.allocatable, node.labels]): node for node in self._nodes}.values()
        )
        engine = Engine(Policy(REQUIRED_FILTERS))
        engine.show(_CLUSTER, kinds, (), 0)
        return sum(not engine.score_shards(pod, [_CLUSTER.name])[0].best for pod in self._pods)

    def arrivals(self, chance: random.Random) -> list[Demand]:
        pods = chance.sample(self._pods, len(self._pods))
        room = self._capacity * INFLATION_PERCENT // 100 - sum(map(gpus.asked_gpu, pods))
        if room < 0:
            while room < 0:
                room += gpus.asked_gpu(pods.pop())
            return pods
        while (room := room - gpus.asked_gpu(pod := chance.choice(self._pods))) >= 0:
            pods.append(pod)
        return pods

    def run(self, candidate: Candidate, seed: int) -> Trial:
        """Run one trial.

        All policies get the same arrivals for a seed, and the engine breaks ties by the order of the nodes.
        """
        chance, policy = random.Random(seed), candidate.load(seed, self.workload)
        pods = self.arrivals(chance)
        required = len(REQUIRED_FILTERS)
        filters: tuple[Enabled[Any], ...] = (
            *policy.filters[:required],
            Enabled("DevicesFit", gpus.DevicesFit()),
            *policy.filters[required:],
        )
        engine, choose = (
            Engine(Policy(filters, policy.scorers, policy.fetchers), REMEMBERED_NODES),
            _device_chooser(policy),
        )
        engine.show(_CLUSTER, chance.sample(self._nodes, len(self._nodes)), (), 0)
        arrived = allocated = allocated_at_100 = placed = 0
        for pod in pods:
            asked = gpus.asked_gpu(pod)
            arrived += asked
            if best := engine.score_shards(pod, [_CLUSTER.name])[0].best:
                node = engine.node(_CLUSTER.name, best)
                room = choose(pod, node) if 0 < asked < gpus.WHOLE else gpus.WHOLE
                node = node.with_run(pod)
                engine.update(_CLUSTER.name, gpus.with_gpus_taken(node, asked, room) if asked else node)
                allocated, placed = allocated + asked, placed + 1
            if arrived <= self._capacity:
                allocated_at_100 = allocated
        percents = (round(100 * amount / self._capacity, 3) for amount in (allocated, allocated_at_100))
        return Trial(seed, next(percents), next(percents), placed, len(pods) - placed)


def _device_chooser(policy: Policy) -> Callable[[Demand, Node], int]:
    """Return the GPU chooser of the first scorer that has one.

    Otherwise a share of a GPU goes to the tightest device.
    """
    for each in policy.scorers:
        checked = each.plugin if isinstance(each.plugin, Checked) else Checked(each.name, each.plugin)
        if hasattr(checked.plugin, "choose_gpu"):
            return partial(_ask_for_device, checked)
    return lambda pod, node: gpus.choices(gpus.free_gpus(node), gpus.asked_gpu(pod))[0]


def _ask_for_device(scorer: Checked, pod: Demand, node: Node) -> int:
    room: Any = scorer.supervise(partial(scorer.plugin.choose_gpu, pod, node))
    if room not in (choices := gpus.choices(gpus.free_gpus(node), gpus.asked_gpu(pod))):
        raise NexusError(
            f"The plugin {scorer.name} chose a GPU with room {room!r:.40}, which is not among {choices}."
        )
    return int(room)
