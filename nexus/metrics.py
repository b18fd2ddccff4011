"""What one process counts. No label takes its values from a request, so the number of series is bounded."""

from collections.abc import Iterable
from enum import StrEnum
from functools import cache

import prometheus_client
from prometheus_client import Counter, Histogram

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

_REQUEST_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_STAGE_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 1800, 3600, 4 * 3600, 24 * 3600)


class Step(StrEnum):
    BUFFER = "buffer"  # From its arrival until it is stored.
    QUEUE = "queue"  # From its arrival until it is given a shard.
    LAUNCH = "launch"  # From then until its Job exists.
    START = "start"  # From then until its container starts.
    RUN = "run"  # From then until its Job ends.


ACCEPTED = Counter("nexus_runs_accepted", "Runs stored and acknowledged.", ["queue"])
FINISHED = Counter("nexus_runs_finished", "Runs that reached a final stage.", ["stage", "cause"])
FAILED_STEPS = Counter("nexus_duty_failures", "Steps of a background duty that failed.", ["duty"])
_STAGE_SECONDS = Histogram(
    "nexus_stage_seconds", "Time that runs spent in each step.", ["stage"], buckets=_STAGE_BUCKETS
)
_REQUESTS = Counter("nexus_http_requests", "Requests answered.", ["route", "status"])
_REQUEST_SECONDS = Histogram(
    "nexus_http_request_seconds", "Time until the answer began.", ["route"], buckets=_REQUEST_BUCKETS
)
_STEPS = {step: _STAGE_SECONDS.labels(step) for step in Step}


def note_durations(step: Step, seconds: Iterable[float]) -> None:
    histogram = _STEPS[step]
    for each in seconds:
        histogram.observe(max(each, 0))


def note_request(route: str, status: int, seconds: float) -> None:
    count, duration = _series_of(route, status)
    count.inc()
    duration.observe(seconds)


@cache
def _series_of(route: str, status: int) -> tuple[Counter, Histogram]:
    return _REQUESTS.labels(route, status), _REQUEST_SECONDS.labels(route)
