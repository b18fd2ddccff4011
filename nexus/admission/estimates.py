"""When a waiting run is likely to start, going by how fast its queue has been moving."""

from collections.abc import Sequence

MIN_SAMPLES = 3
# A run that waited less than this found room at once, so it says nothing of how fast room comes free.
MIN_WAIT_SECONDS = 1


def seconds_to_start(
    position: int, recent: Sequence[tuple[float, float]], backlog_since: float, now: float
) -> float | None:
    """Estimate the wait of the run at that position in its queue, or return None if there is no basis.

    `recent` has the arrival and the start of the queue's latest runs, the last to start first.
    Only starts since the queue was last empty count. So does the time since the last of them, and the
    estimate therefore grows while the queue stands still.
    """
    starts = []
    for arrived_at, started_at in recent:
        if started_at < backlog_since:
            break
        backlog_since = min(backlog_since, arrived_at)
        if started_at - arrived_at > MIN_WAIT_SECONDS:
            starts.append(started_at)
    if len(starts) < MIN_SAMPLES or starts[0] == starts[-1]:
        return None
    return position * (now - starts[-1]) / sum(start > starts[-1] for start in starts)


def roughly(seconds: float) -> str:
    if seconds < 55:
        return f"{max(5, round(seconds / 5) * 5)} s"
    if seconds < 90 * 60:
        return f"{round(seconds / 60)} min"
    return f"{round(seconds / 3600)} h" if seconds < 48 * 3600 else f"{round(seconds / 86_400):,} days"


def ordinal(number: int) -> str:
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"
