"""Clocks, meters and summaries for the benchmarks. They need Linux."""

import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def cpu_seconds(*pids: int, with_children: bool = False) -> float:
    """Return the CPU time of the processes.

    Children that have ended, as PostgreSQL's do, can be counted too.
    """
    seconds = 0.0
    for process in map(psutil.Process, pids):
        seconds += sum(process.cpu_times()[: 4 if with_children else 2])
        for child in process.children() if with_children else ():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(child.cpu_times()[:2])
    return seconds


def largest_megabytes(processes: Iterable[psutil.Process]) -> float:
    largest = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            largest = max(largest, process.memory_info().rss)
    return largest / 1e6


def peak_rss_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def spread(values: Iterable[float], digits: int = 2) -> str:
    """Format the median, the minimum and the maximum of the values."""
    ordered = sorted(values)
    return "{:,.{n}f} ({:,.{n}f} to {:,.{n}f})".format(
        statistics.median(ordered), ordered[0], ordered[-1], n=digits
    )


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Format the ratios turn by turn, since the machine's speed drifts."""
    return spread(mine / other for mine, other in zip(ours, theirs, strict=True))
