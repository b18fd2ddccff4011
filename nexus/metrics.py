"""The metrics that one process counts.

No label takes its values from a request, so the number of series is bounded.
"""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from functools import partial
from itertools import accumulate

import prometheus_client
from prometheus_client import REGISTRY, Counter, Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_REQUEST_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_STAGES = (
    "Time from a run's arrival until it is stored (buffer) and until it has a shard (queue); then until "
    "its Job exists (launch), its container starts (start), and its Job ends (run)."
)
_STAGE_BOUNDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 1800, 3600, 4 * 3600, 24 * 3600)


class Step(StrEnum):
    BUFFER = "buffer"
    QUEUE = "queue"
    LAUNCH = "launch"
    START = "start"
    RUN = "run"


class _Tally:
    """A histogram with no lock of its own. The library's takes two per value, which slows accepts."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        bounds = [*map(str, map(float, self.bounds)), "+Inf"]
        family.add_metric(labels, list(zip(bounds, accumulate(self.counts.copy()), strict=True)), self.total)


class _Timings(Collector):
    def collect(self) -> Iterator[Metric]:
        steps = HistogramMetricFamily("nexus_stage_seconds", _STAGES, labels=["stage"])
        for step, tally in _STEPS.items():
            tally.add_to(steps, step.value)
        labels = ["route", "status"]
        counts = CounterMetricFamily("nexus_http_requests", "Requests answered.", labels=labels)
        times = HistogramMetricFamily(
            "nexus_http_request_seconds", "Time until the answer began.", labels=labels
        )
        for (route, status), tally in _REQUESTS.copy().items():
            counts.add_metric([route, str(status)], sum(tally.counts))
            tally.add_to(times, route, str(status))
        yield from (steps, counts, times)


ACCEPTED = Counter("nexus_runs_accepted", "Runs stored and acknowledged, dry ones too.", ["queue"])
FINISHED = Counter(
    "nexus_runs_finished",
    "Runs ended, without dry ones. The cause is the error's kind, or reported, cancelled or none.",
    ["stage", "cause"],
)
PREEMPTED = Counter("nexus_runs_preempted", "Attempts stopped to make room for another run.")
FAILED_STEPS = Counter("nexus_duty_failures", "Steps of a controller that failed.", ["duty"])
SKIPPED_PLUGINS = Counter(
    "nexus_plugin_skips",
    "Calls of a placement plugin that were slow, raised or invalid.",
    ["plugin", "cause"],
)
_STEPS = {step: _Tally(_STAGE_BOUNDS) for step in Step}
_STEPS_LOCK = threading.Lock()
_REQUESTS: dict[tuple[str, int], _Tally] = defaultdict(partial(_Tally, _REQUEST_BOUNDS))
_TIMINGS = _Timings()
REGISTRY.register(_TIMINGS)
COLLECTORS = (ACCEPTED, FINISHED, PREEMPTED, FAILED_STEPS, SKIPPED_PLUGINS, _TIMINGS)


def note_durations(step: Step, seconds: Iterable[float]) -> None:
    add = _STEPS[step].add
    with _STEPS_LOCK:
        for each in seconds:
            add(each if each > 0 else 0)


def note_request(route: str, status: int, seconds: float) -> None:
    """Count a request. Call this from the event loop only."""
    _REQUESTS[route, status].add(seconds)
