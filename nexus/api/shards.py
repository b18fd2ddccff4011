"""`/api/v1/shards`."""

from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from nexus.api.openapi import PROBLEMS, documented
from nexus.api.policy import reads_setup
from nexus.api.responses import json_response
from nexus.api.services import services_of
from nexus.runs.records import timestamp
from nexus.runs.stages import NOT_STARTED, AttemptState
from nexus.store import fleet

router = APIRouter(tags=["shards"], responses=PROBLEMS)


class ShardSummary(Struct):
    name: str
    kind: Literal["kubernetes", "local"]
    state: Literal["ready", "unreachable"]
    since: str | None
    problem: str | None
    worker: Annotated[str | None, Meta(description="The process that holds its lease.")]
    starting: Annotated[int, Meta(description="Attempts whose container has yet to start.")]
    running: int


class Shards(Struct):
    items: list[ShardSummary]


@router.get("/api/v1/shards", **documented(Shards))
@reads_setup
def list_shards(request: Request) -> Response:
    return json_response(
        Shards(list(map(_summary, services_of(request).context.database.read(fleet.statuses))))
    )


def _summary(status: fleet.ShardStatus) -> ShardSummary:
    return ShardSummary(
        name=status.terms.name,
        kind="local" if status.terms.is_local else "kubernetes",
        state="unreachable" if status.problem else "ready",
        since=timestamp(status.since) if status.since else None,
        problem=status.problem,
        worker=status.holder,
        starting=sum(status.attempts[state] for state in NOT_STARTED),
        running=status.attempts[AttemptState.STARTED] + status.attempts[AttemptState.STOPPING],
    )
