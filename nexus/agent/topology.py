"""Reads the machine's CPUs, and works out which of them the kubelet keeps for itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from msgspec import Struct, field

from nexus.placement.cpusets import STATIC, Cpu, CpuPolicy, CpuSet, format_cpuset, parse_cpuset
from nexus.templates.units import parse_quantity


class KubeletConfig(Struct, rename="camel"):
    cpu_manager_policy: str = "none"
    cpu_manager_policy_options: dict[str, str] = {}
    reserved_system_cpus: str = field(default="", name="reservedSystemCPUs")
    kube_reserved: dict[str, str] = {}
    system_reserved: dict[str, str] = {}


def read_cpus(folder: Path) -> list[Cpu]:
    """Read the CPUs from /sys/devices/system/cpu. Cores are numbered across sockets, as lscpu does."""
    cpus: list[Cpu] = []
    cores: dict[str, int] = {}
    for number in sorted(parse_cpuset((folder / "online").read_text())):
        own = folder / f"cpu{number}"
        core = cores.setdefault((own / "topology/thread_siblings_list").read_text(), len(cores))
        socket = max(0, int((own / "topology/physical_package_id").read_text()))
        numa = min((int(link.name.removeprefix("node")) for link in own.glob("node[0-9]*")), default=0)
        cpus.append(Cpu(number, core, socket, numa))
    return cpus


def policy_of(config: KubeletConfig, cpus: Sequence[Cpu]) -> CpuPolicy:
    reserved = _reserved(config, cpus) if config.cpu_manager_policy == STATIC else ()
    return CpuPolicy(config.cpu_manager_policy, config.cpu_manager_policy_options, format_cpuset(reserved))


def take_by_topology(cpus: Sequence[Cpu], count: int) -> CpuSet:
    """Choose CPUs as the kubelet does.

    It takes whole units from the largest down, and from where fewest CPUs are free.
    """
    if count > len(cpus):
        raise ValueError(f"{count} CPUs are to be reserved, of {len(cpus)}")
    larger_first = sorted(("node", "socket"), key=lambda level: len(_grouped(cpus, attrgetter(level))))
    levels = [*map(attrgetter, larger_first), attrgetter("socket", "core"), attrgetter("id")]
    taken: set[Cpu] = set()
    for depth, level in enumerate(levels, start=1):
        free = [_grouped([cpu for cpu in cpus if cpu not in taken], each) for each in levels[:depth]]
        turns = [
            (
                [
                    (len(groups[each(unit[0])]), each(unit[0]))
                    for each, groups in zip(levels, free, strict=False)
                ],
                unit,
            )
            for unit in _grouped(cpus, level).values()
            if taken.isdisjoint(unit)
        ]
        for _, unit in sorted(turns, key=lambda turn: turn[0]):
            if len(taken) + len(unit) <= count:
                taken.update(unit)
    return frozenset(cpu.id for cpu in taken)


def _grouped(cpus: Sequence[Cpu], key: Callable[[Cpu], object]) -> Mapping[object, list[Cpu]]:
    groups = defaultdict(list)
    for cpu in cpus:
        groups[key(cpu)].append(cpu)
    return groups


def _reserved(config: KubeletConfig, cpus: Sequence[Cpu]) -> CpuSet:
    if named := parse_cpuset(config.reserved_system_cpus):
        if not named <= {cpu.id for cpu in cpus}:
            raise ValueError(
                f"the kubelet's reservedSystemCPUs, {format_cpuset(named)}, are not all on this machine"
            )
        return named
    amounts = (
        parse_quantity(each.get("cpu", "0")) for each in (config.kube_reserved, config.system_reserved)
    )
    if not (count := math.ceil(sum(amounts))):
        raise ValueError("the kubelet has the static CPU policy, but reserves no CPU")
    return take_by_topology(cpus, count)
