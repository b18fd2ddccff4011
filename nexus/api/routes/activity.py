"""`/api/v1/activity`."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec import Meta, Struct

from nexus.api.auth.policy import caller_of, reads_setup
from nexus.api.openapi import PROBLEMS, documented
from nexus.api.responses import json_response
from nexus.api.services import services_of
from nexus.runs.records import timestamp
from nexus.store.queries.fleet import activity
from nexus.store.queries.fleet.activity import KEPT_SECONDS, STEP_SECONDS, Point

router = APIRouter(tags=["status"], responses=PROBLEMS)

POINTS = 60


class Activity(Struct, rename="camel"):
    start: str
    step_seconds: int
    points: Annotated[list[Point], Meta(description="The most that waited and ran, and how many ended.")]


@router.get("/api/v1/activity", **documented(Activity))
@reads_setup
def show_activity(
    request: Request, minutes: Annotated[int, Query(ge=10, le=KEPT_SECONDS // 60, multiple_of=10)] = 60
) -> Response:
    """Sixty points of queue depth and throughput, over the runs that the caller may read."""
    database, grants = services_of(request).context.database, caller_of(request).grants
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
    return json_response(Activity(timestamp(start), width, points))
