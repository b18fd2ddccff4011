"""A node's CPUs, and the annotations in which Koordinator reports them on its NodeResourceTopology."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TypeVar

import msgspec
from msgspec import Struct, field

T = TypeVar("T")

TOPOLOGY_GROUP = "topology.node.k8s.io"
TOPOLOGIES_PATH = f"/apis/{TOPOLOGY_GROUP}/v1alpha1/noderesourcetopologies"
POLICY = "kubelet.koordinator.sh/cpu-manager-policy"
ALLOCATIONS = "node.koordinator.sh/pod-cpu-allocs"
TOPOLOGY = "node.koordinator.sh/cpu-topology"
SHARED_POOLS = "node.koordinator.sh/cpu-shared-pools"
PROBLEM = "nexus.runs/problem"  # Our own annotation, which says why the agent left out some of the above.
RESOURCE_STATUS = "scheduling.koordinator.sh/resource-status"  # On a pod that Koordinator has pinned.

STATIC = "static"
MAX_CPUS = 8192  # Linux's own limit.

_RANGE = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")

CpuSet = frozenset[int]


class Cpu(Struct, frozen=True):
    id: int
    core: int
    socket: int
    node: int  # The NUMA node.


class Topology(Struct):
    detail: list[Cpu]


class CpuPolicy(Struct, omit_defaults=True):
    policy: str = ""
    options: dict[str, str] = {}
    reserved: str = field(default="", name="reservedCPUs")


class Allocation(Struct, omit_defaults=True, rename="camel"):
    namespace: str = ""
    name: str = ""
    uid: str = ""
    cpuset: str = ""
    managed_by_kubelet: bool = False


class _WithCpuSet(Struct):
    cpuset: str = ""


def parse_cpuset(text: str) -> CpuSet:
    cpus: set[int] = set()
    for part in set(text.strip().split(",")) if text.strip() else ():
        match = _RANGE.fullmatch(part.strip())
        if not (match and int(match[1]) <= (last := int(match[2] or match[1])) < MAX_CPUS):
            raise ValueError(f"{text[:40]!r} is not a list of CPUs")
        cpus.update(range(int(match[1]), last + 1))
    return frozenset(cpus)


def format_cpuset(cpus: Iterable[int]) -> str:
    runs = (
        [cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(cpus)), lambda each: each[1] - each[0])
    )
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def read_annotation(
    annotations: Mapping[str, str], name: str, kind: type[T], default: str | None = None
) -> T:
    """Decode a JSON annotation. If it is missing or malformed, raise a `ValueError` that names it."""
    if (text := annotations.get(name, default)) is None:
        raise ValueError(f"{name} is missing")
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"{name} is malformed: {error}") from None


def pinned_by_koordinator(pod_annotations: Mapping[str, str]) -> CpuSet:
    """The CPUs that Koordinator gave a pod. As in Koordinator, a malformed annotation pins none."""
    try:
        return parse_cpuset(read_annotation(pod_annotations, RESOURCE_STATUS, _WithCpuSet, "{}").cpuset)
    except ValueError:
        return frozenset()
