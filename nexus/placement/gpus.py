"""GPUs device by device, in thousandths, for the plugins that pack them.

A cluster hands out whole GPUs. Parts of one exist only in `nexus simulate packing`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from nexus.placement.amounts import CPU, GPU
from nexus.placement.facts import Demand, Node, ShardFacts

WHOLE = 1000
GPU_MILLI = "nexus.runs/gpu-milli"  # Used where GPUs are shared. Less than 1,000 is part of one device.
MODEL_LABEL = "nvidia.com/gpu.product"

_FREE, _KINDS = "gpu_free", "gpu_kinds"

Devices = tuple[int, ...]


class Typical(NamedTuple):
    """A size of pod in a workload."""

    cpu: int  # Millicores.
    gpu: int  # Thousandths.
    pods: float = 1  # How many pods have this size.
    models: tuple[str, ...] = ()  # Empty means any.

    @classmethod
    def of(cls, demand: Demand) -> "Typical":
        terms = demand.affinity.required.node_selector_terms if demand.affinity.required else ()
        wanted = [each for term in terms for each in term.match_expressions if each.key == MODEL_LABEL]
        models = [model for each in wanted if each.operator == "In" for model in each.values]
        return cls(demand.requests.get(CPU, 0), asked_gpu(demand), 1, tuple(sorted(models)))


def asked_gpu(demand: Demand) -> int:
    """How much GPU the demand asks for, in thousandths of a device."""
    return demand.requests.get(GPU_MILLI) or demand.requests.get(GPU, 0) * WHOLE


def free_gpus(node: Node) -> Devices:
    """The free thousandths of each device, from least to most."""
    if (known := node.facts.get(_FREE)) is not None:
        return tuple(known)
    idle = max(0, node.free(GPU))
    return (0,) * (node.allocatable.get(GPU, 0) - idle) + (WHOLE,) * idle


def kind_of(asked: int) -> int:
    """A pod's kind is its number of devices, or 0 if it has part of one."""
    return asked // WHOLE


def kinds_on(node: Node) -> Sequence[int] | None:
    """The kinds of the GPU pods on the node. None if it has some, but their kinds are unknown."""
    kinds: Sequence[int] | None = node.facts.get(_KINDS, None if node.requested.get(GPU) else ())
    return kinds


def can_take(devices: Devices, asked: int) -> bool:
    if asked > WHOLE:
        return devices.count(WHOLE) * WHOLE >= asked
    return not asked or (bool(devices) and devices[-1] >= asked)


def choices(devices: Devices, asked: int) -> list[int]:
    """The room on each device that could take the request, the tightest first."""
    return [room for room in devices if room >= min(asked, WHOLE)]


def after_taking(devices: Devices, asked: int, room: int) -> Devices:
    """The devices after a request is met. Part of a GPU is taken from a device with that much `room`."""
    if asked >= WHOLE:
        return (0,) * (asked // WHOLE) + devices[: -(asked // WHOLE)]
    at = devices.index(room)
    return tuple(sorted((*devices[:at], room - asked, *devices[at + 1 :])))


def with_idle_gpus(node: Node, count: int) -> Node:
    allocatable = {**node.allocatable, GPU: count, GPU_MILLI: count * WHOLE}
    return structs.replace(node, allocatable=allocatable, facts={**node.facts, _FREE: (WHOLE,) * count})


def with_gpus_taken(node: Node, asked: int, room: int) -> Node:
    """The node after a request is met. A device counts as a requested GPU once any part of it is taken."""
    kinds, devices = (
        tuple({*node.facts.get(_KINDS, ()), kind_of(asked)}),
        after_taking(free_gpus(node), asked, room),
    )
    requested = {**node.requested, GPU: len(devices) - devices.count(WHOLE)}
    return structs.replace(node, requested=requested, facts={**node.facts, _FREE: devices, _KINDS: kinds})


class DevicesFit:
    """Rejects a node whose free GPU is enough in total, but is spread over too many devices."""

    reads = ("requests",)

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[str | None] | None:
        if not (asked := asked_gpu(demand)):
            return None
        return [None if can_take(free_gpus(node), asked) else "no GPU has the room" for node in nodes]
