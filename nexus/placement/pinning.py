"""How many CPUs a node has free for pinning, by the report on it and the pods that are there."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, structs

from nexus.placement import cpusets
from nexus.placement.amounts import CPU, amounts_of
from nexus.placement.cpusets import Allocation, CpuPolicy, CpuSet, Topology, parse_cpuset, read_annotation
from nexus.placement.facts import Node
from nexus.templates.tiers import EXCLUSIVE_CPUS

MAX_PROBLEM_LENGTH = 200


class CpuReport(Struct, frozen=True):
    node: str
    problem: str | None = None
    units: tuple[CpuSet, ...] | None = None  # Unreserved cores, or single CPUs. None if it does not pin.
    threads_per_core: int = 1
    taken: CpuSet = frozenset()
    pods: frozenset[str] = frozenset()  # The UIDs of the pods that hold the taken CPUs.


class Pins(Struct, frozen=True):
    """The CPUs that are pinned for one pod."""

    uid: str
    count: int  # What a kubelet with the static policy gives it.
    by_koordinator: CpuSet
    is_ours: bool


def read_report(topology: Mapping[str, Any]) -> CpuReport:
    """Read a NodeResourceTopology. If it is unusable, the report's `problem` says why."""
    name, annotations = topology["metadata"]["name"], topology["metadata"].get("annotations") or {}
    try:
        return _read(name, annotations)
    except ValueError as error:
        problem = f"its CPU report is unusable: {annotations.get(cpusets.PROBLEM) or error}"
        return CpuReport(name, problem[:MAX_PROBLEM_LENGTH])


def kubelet_uid(pod: Mapping[str, Any]) -> str:
    """The UID by which the kubelet knows the pod. For a static pod it differs from the API server's."""
    return str(
        (pod["metadata"].get("annotations") or {}).get("kubernetes.io/config.mirror", pod["metadata"]["uid"])
    )


def kubelet_pins(pod: Mapping[str, Any]) -> int:
    if (pod.get("status") or {}).get("qosClass") != "Guaranteed":
        return 0
    sidecars = [
        each for each in pod["spec"].get("initContainers") or () if each.get("restartPolicy") == "Always"
    ]
    asked = (
        amounts_of((each.get("resources") or {}).get("requests")).get(CPU, 0)
        for each in (*pod["spec"]["containers"], *sidecars)
    )
    return sum(millicores // 1000 for millicores in asked if not millicores % 1000)


def with_pinning(node: Node, report: CpuReport, pods: Iterable[Pins]) -> Node:
    """Add exclusive CPUs to the node's resources. A pod that the report lacks yet counts by its request."""
    if report.units is None:
        return structs.replace(node, pinning_problem=report.problem)
    taken, unreported, ours = set(report.taken), 0, 0
    for each in pods:
        taken |= each.by_koordinator
        unreported += each.count * (each.uid not in report.pods and not each.by_koordinator)
        ours += each.count * each.is_ours
    return structs.replace(
        node,
        allocatable={**node.allocatable, EXCLUSIVE_CPUS: sum(map(len, report.units))},
        requested={
            **node.requested,
            EXCLUSIVE_CPUS: unreported + sum(len(unit) for unit in report.units if unit & taken),
        },
        held_by_runs={**node.held_by_runs, EXCLUSIVE_CPUS: ours} if ours else node.held_by_runs,
        threads_per_core=report.threads_per_core,
    )


def _read(name: str, annotations: Mapping[str, str]) -> CpuReport:
    if not annotations.keys() & {cpusets.POLICY, cpusets.TOPOLOGY, cpusets.PROBLEM}:
        return CpuReport(name)  # Other programs make these objects too.
    policy = read_annotation(annotations, cpusets.POLICY, CpuPolicy)
    if policy.policy != cpusets.STATIC:
        return CpuReport(name)
    if not (reserved := parse_cpuset(policy.reserved)):
        raise ValueError(f"{cpusets.POLICY} has no reservedCPUs")
    maybe_allocations: Any = list[Allocation] | None
    allocations = read_annotation(annotations, cpusets.ALLOCATIONS, maybe_allocations) or []
    if not all(each.cpuset for each in allocations):
        raise ValueError(f"{cpusets.ALLOCATIONS} has an entry without a cpuset")
    # The kubelet reads it with Go's ParseBool.
    is_by_cores = policy.options.get("full-pcpus-only", "").lower() in ("true", "t", "1")
    units: dict[object, set[int]] = defaultdict(set)
    for cpu in read_annotation(annotations, cpusets.TOPOLOGY, Topology).detail:
        units[(cpu.socket, cpu.core) if is_by_cores else cpu.id].add(cpu.id)
    return CpuReport(
        name,
        units=tuple(frozenset(unit) for unit in units.values() if not unit & reserved),
        threads_per_core=max(map(len, units.values()), default=1),
        taken=frozenset().union(*(parse_cpuset(each.cpuset) for each in allocations)),
        pods=frozenset(each.uid for each in allocations),
    )
