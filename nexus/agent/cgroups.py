"""Reads and writes pods' cgroups, of either version and under either of the kubelet's drivers."""

import errno
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from nexus.placement.amounts import CPU, MEMORY, Amounts

PERIOD = 100_000  # The period is in microseconds.
UNLIMITED = -1
PAGE = 65_536  # The kernel rounds a memory limit down to its own page, which is no larger.

_ALL_PODS = ("kubepods", "kubepods.slice", "*/kubepods", "*/*kubepods.slice", "*/*/kubepods")
_POD = re.compile(r"(?:.*-)?pod([0-9a-f_-]{32,36})(?:\.slice)?")


class Limits(Struct, frozen=True):
    shares: int
    quota: int
    memory: int


class Cgroups:
    """The node's cgroups. A cgroup is named by its path within a hierarchy."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._is_unified = (root / "cgroup.controllers").exists()
        self._top: Path | None = None

    def of_pods(self) -> dict[str, Path]:
        """Return each pod's cgroup, by the pod's UID."""
        base = self._folder("memory", Path())
        if self._top is None or not self._top.is_dir():
            self._top = next((found for pattern in _ALL_PODS for found in base.glob(pattern)), None)
        if self._top is None:
            raise ValueError(f"{base} has no cgroup kubepods")
        classes = [path for path in _children(self._top) if not _POD.fullmatch(path.name)]
        return {
            match[1].replace("_", "-"): path.relative_to(base)
            for parent in (self._top, *classes)
            for path in _children(parent)
            if (match := _POD.fullmatch(path.name))
        }

    def of_container(self, pod: Path, container_id: str) -> Path | None:
        bare = container_id.rpartition("/")[2]
        names = (path.name for path in _children(self._folder("memory", pod)))
        # CRI-O has a second cgroup with the container's id, for its monitor.
        return next((pod / name for name in names if bare and bare in name and "conmon" not in name), None)

    def use(self, cgroup: Path) -> Amounts:
        """Return the milliseconds of CPU so far, and the working set in bytes as the kubelet counts it."""
        memory = self._folder("memory", cgroup)
        if self._is_unified:
            cpu = _field(memory / "cpu.stat", "usage_usec") // 1000
            used = int((memory / "memory.current").read_text()) - _field(
                memory / "memory.stat", "inactive_file"
            )
        else:
            cpu = int((self._folder("cpuacct", cgroup) / "cpuacct.usage").read_text()) // 1_000_000
            used = int((memory / "memory.usage_in_bytes").read_text()) - _field(
                memory / "memory.stat", "total_inactive_file"
            )
        return {CPU: cpu, MEMORY: max(0, used)}

    def limit(self, cgroup: Path, limits: Limits) -> None:
        cpu, memory = self._folder("cpu", cgroup), self._folder("memory", cgroup)
        if self._is_unified:
            _set(cpu / "cpu.weight", _weight(limits.shares, is_pod=bool(_POD.fullmatch(cgroup.name))))
            _set(cpu / "cpu.max", f"{'max' if limits.quota == UNLIMITED else limits.quota} {PERIOD}")
            _set(memory / "memory.max", "max" if limits.memory == UNLIMITED else limits.memory)
            return
        _set(cpu / "cpu.shares", limits.shares)
        _set(cpu / "cpu.cfs_period_us", PERIOD)
        _set(cpu / "cpu.cfs_quota_us", limits.quota)
        try:
            _set(memory / "memory.limit_in_bytes", limits.memory)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            # Cgroup v1 refuses a limit below the current usage, and kills nothing to meet it.
            used = int((memory / "memory.usage_in_bytes").read_text())
            if used + PAGE < int((memory / "memory.limit_in_bytes").read_text()):
                _set(memory / "memory.limit_in_bytes", used + PAGE)
            raise ValueError(
                "it passed its memory limit before that could be set, and is held to what it has"
            ) from None

    def _folder(self, controller: str, cgroup: Path) -> Path:
        return self._root / cgroup if self._is_unified else self._root / controller / cgroup


def _weight(shares: int, *, is_pod: bool) -> int:
    """Convert CPU shares to a weight in the way that the siblings' are, since weights are relative.

    The kubelet converts a pod's shares along a line. Since runc 1.3.2 and crun 1.23, a container's go along a
    curve that takes the default of 1,024 to the default of 100.
    """
    if is_pod:
        return 1 + (shares - 2) * 9999 // 262142
    bits = math.log2(shares)
    return math.ceil(10 ** ((bits - 1) * (bits + 126) / 612))


def _children(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        yield from (folder / each.name for each in entries if each.is_dir(follow_symlinks=False))


def _field(path: Path, name: str) -> int:
    if not (match := re.search(rf"^{name} (\d+)$", path.read_text(), re.MULTILINE)):
        raise ValueError(f"{path} has no {name}")
    return int(match[1])


def _set(path: Path, value: object) -> None:
    """Write the value only if it differs, because writing a quota starts a new period."""
    if path.read_text().strip() != str(value):
        path.write_text(str(value))
