"""The progress and metrics that an algorithm reports while it runs."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from nexus.runner.reporting import MAX_NAME_LENGTH, MAX_NAMES

MAX_REPORT_BYTES = 16 << 10
MAX_KEPT = 10_000  # Of a run's older reports about so many are kept, evenly spaced.
ALWAYS_KEPT = 1000  # So many of the latest are never thinned out.

Values = Annotated[dict[Annotated[str, Meta(max_length=MAX_NAME_LENGTH)], Any], Meta(max_length=MAX_NAMES)]


class ProgressReport(Struct, frozen=True):
    number: int
    attempt: int
    at: float
    document: str


def stride_for(count: int) -> int:
    """Return the spacing of the reports that are kept. It doubles, so those kept now were kept before."""
    return 1 << (max(count - 1, 0) // MAX_KEPT).bit_length()


def merged(earlier: Values, later: list[Values]) -> Values:
    """Return the latest value of each name."""
    latest = dict(earlier)
    for values in later:
        latest |= values
    return dict(list(latest.items())[-MAX_NAMES:])


def news_key(run_id: str) -> str:
    """Return the key under which those who follow a run's reports are woken."""
    return f"reports/{run_id}"
