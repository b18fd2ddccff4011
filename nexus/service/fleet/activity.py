"""Condenses the sampled activity of the queues into a fixed number of points."""

from nexus.access.rights import Caller
from nexus.runs.accounting.activity import STEP_SECONDS, Point
from nexus.runtime.context import Context
from nexus.store.queries.fleet import activity

POINTS = 60


def recent_activity(context: Context, reader: Caller, minutes: int) -> tuple[int, int, list[Point]]:
    """Return the time of the first point, the seconds that each point covers, and the points."""
    database, grants = context.database, reader.grants
    width = minutes * 60 // POINTS
    # The latest steps have yet to be sampled, and would look idle.
    start = (int(database.clock() - 2 * STEP_SECONDS) // width + 1 - POINTS) * width
    points = [Point() for _ in range(POINTS)]
    for at, step in database.read(activity.visible_by_step, start, grants).items():
        point = points[min((at - start) // width, POINTS - 1)]
        point.waiting, point.running = max(point.waiting, step.waiting), max(point.running, step.running)
        point.completed += step.completed
        point.failed += step.failed
        point.cancelled += step.cancelled
    return start, width, points
