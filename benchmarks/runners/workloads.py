"""The functions that Nexus and its peers execute, and the figures that are measured with them."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

WORKERS = 2
WARMING_SECONDS = 2
ROUND_TRIPS = 200
SPINS, SPIN_SECONDS = 1000, 0.02
MIXED, SLOW_EVERY = 1000, 125

# It takes a function's name and an argument for each call, and returns all the results.
Map = Callable[[str, Sequence[float]], list[Any]]


def trivial(x: float) -> float:
    return x


def spin(x: float) -> float:
    until = time.thread_time() + x
    while time.thread_time() < until:
        sum(range(1000))
    return x


def nap(x: float) -> float:
    time.sleep(x)
    return x


def measure(
    map_all: Map, call_one: Callable[[float], Any], count: int, names: Sequence[str]
) -> dict[str, float]:
    """Each figure is timed from the first submission until the caller holds every result."""

    def seconds(name: str, arguments: Sequence[float]) -> float:
        warm_until = time.perf_counter() + WARMING_SECONDS
        while time.perf_counter() < warm_until:
            map_all(name, [0.02] * 100 if name != "trivial" else range(count // 5))
        began = time.perf_counter()
        results = map_all(name, arguments)
        elapsed = time.perf_counter() - began
        if results != list(arguments):
            raise SystemExit(f"The results of {name} are wrong.")
        return elapsed

    def round_trip() -> float:
        times = []
        for number in range(ROUND_TRIPS):
            time.sleep(0.005)
            began = time.perf_counter()
            call_one(number)
            times.append(time.perf_counter() - began)
        return statistics.median(times) * 1000

    mixed = [2 if number % SLOW_EVERY == SLOW_EVERY // 2 else 0.001 for number in range(MIXED)]
    figures: dict[str, Callable[[], float]] = {
        "trivial": lambda: count / seconds("trivial", range(count)),
        "round-trip": round_trip,
        "cpu-bound": lambda: SPINS * SPIN_SECONDS / WORKERS / seconds("spin", [SPIN_SECONDS] * SPINS),
        "mixed": lambda: seconds("nap", mixed),
    }
    return {name: figures[name]() for name in names}
