"""Reads the resources that Koordinator's annotations on a Node reserve."""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from nexus.agent.topology import take_by_topology
from nexus.placement.amounts import CPU, Amounts, amounts_of
from nexus.placement.cpusets import Cpu, CpuSet, parse_cpuset, read_annotation

RESERVATION = "node.koordinator.sh/reservation"
SYSTEM_QOS = "node.koordinator.sh/system-qos-resource"


class _Reservation(Struct):
    resources: dict[str, str | float] = {}
    cpus: str = field(default="", name="reservedCPUs")


class _SystemQos(Struct, rename="camel"):
    cpuset: str = ""
    cpuset_exclusive: bool = True


def reserved_amounts(annotations: Mapping[str, str]) -> Amounts:
    reservation = read_annotation(annotations, RESERVATION, _Reservation, "{}")
    named = parse_cpuset(reservation.cpus)
    return amounts_of(reservation.resources) | ({CPU: 1000 * len(named)} if named else {})


def cpus_set_aside(annotations: Mapping[str, str], cpus: Sequence[Cpu]) -> CpuSet:
    named = parse_cpuset(read_annotation(annotations, RESERVATION, _Reservation, "{}").cpus)
    count = math.ceil(reserved_amounts(annotations).get(CPU, 0) / 1000)
    system = read_annotation(annotations, SYSTEM_QOS, _SystemQos, "{}")
    reserved = named or (take_by_topology(cpus, count) if count else frozenset())
    return reserved | parse_cpuset(system.cpuset if system.cpuset_exclusive else "")
