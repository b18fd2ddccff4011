"""The state of a simulated fleet after each event, which holds until the next."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence

from nexus.admission.shares import dominant_share
from nexus.admission.snapshot import FleetSnapshot
from nexus.placement.amounts import CPU, MEMORY, PODS, Amounts

SLOTS = "slots"  # This resource is the slots of local shards.


class Timeline:
    def __init__(self, usable: Amounts) -> None:
        self.usable = {**usable, PODS: usable.get(PODS, 0) + usable.get(SLOTS, 0)}
        self._usable = {
            name: usable[name] for name in sorted(usable) if name in (CPU, MEMORY, SLOTS) or "/" in name
        }
        self.times = array("d")
        self.waiting = array("d")
        self.fairness = array("d")  # Fairness is NaN while fewer than two queues have runs waiting.
        self.utilisation = {name: array("d") for name in self._usable}  # Utilisation is in percent.

    def record(self, snapshot: FleetSnapshot, waiting: Mapping[str, int], busy: Mapping[str, int]) -> None:
        rivals = [snapshot.queues[name] for name, runs in waiting.items() if runs]
        self.times.append(snapshot.now)
        self.waiting.append(sum(waiting.values()))
        self.fairness.append(
            jain_index([dominant_share(each.used, snapshot.capacity) / each.weight for each in rivals])
        )
        for name, usable in self._usable.items():
            self.utilisation[name].append(100 * busy.get(name, 0) / usable)

    def while_runs_wait(self, series: Sequence[float]) -> list[float]:
        return [value if runs else math.nan for value, runs in zip(series, self.waiting, strict=True)]

    def mean_of(self, series: Sequence[float], start: float = 0, stop: float = math.inf) -> float | None:
        """Return the mean of a series over the time for which it has a value."""
        times = self.times
        spans = [
            (min(stop, times[index + 1]) - max(start, times[index]), series[index])
            for index in range(
                max(0, bisect_right(times, start) - 1), min(bisect_left(times, stop), len(times) - 1)
            )
            if not math.isnan(series[index])
        ]
        seconds = sum(span for span, _ in spans)
        return sum(span * value for span, value in spans) / seconds if seconds else None


def jain_index(shares: Sequence[float]) -> float:
    """Return Jain's fairness index: 1 if all shares are equal, and 1/n if one of n has everything."""
    if len(shares) < 2 or not any(shares):
        return math.nan
    return sum(shares) ** 2 / (len(shares) * sum(share**2 for share in shares))
