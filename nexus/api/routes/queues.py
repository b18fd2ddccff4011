"""`/api/v1/queues`."""

from collections import Counter
from typing import Annotated, Literal

import structlog
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from nexus.access.rights import ANYONE, Caller, Role
from nexus.admission.queues import QueueLoad
from nexus.api.auth.policy import caller_of, operates_fleet, reads_setup
from nexus.api.openapi import PROBLEMS, documented
from nexus.api.responses import json_response
from nexus.api.services import services_of
from nexus.errors import NotFound, suggest
from nexus.placement.amounts import PODS, Amounts, quantities_of, total
from nexus.runs.records import timestamp
from nexus.runtime.context import Controller
from nexus.store.database import Transaction
from nexus.store.queries import waiting
from nexus.store.queries.fleet import queues, usage
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.transitions import gates

log = structlog.get_logger()

router = APIRouter(tags=["queues"], responses=PROBLEMS)

QUEUES_PATH = "/api/v1/queues"


class QueueSummary(Struct, rename="camel"):
    name: str
    state: Annotated[
        Literal["open", "paused", "retired"],
        Meta(description="Retired: its manifest has gone, but not its runs."),
    ]
    weight: float
    waiting: int
    held: Annotated[int, Meta(description="Kept out of it by dependencies, a time or a sweep's limit.")]
    waiting_since: str | None
    running: Annotated[int, Meta(description="Runs that have a shard, whether or not they have started.")]
    max_running: int | None
    used: Annotated[dict[str, str], Meta(description="What those runs request.")]
    quota: dict[str, str]


class Queues(Struct):
    items: list[QueueSummary]
    problems: Annotated[list[str], Meta(description="Of manifests. Their queues stay as they last were.")]


@router.get(QUEUES_PATH, **documented(Queues))
@reads_setup
def list_queues(request: Request) -> Response:
    """Each queue's state, use and limits, and what is wrong with any queue's manifest.

    A `state` is `open`, `paused` or `retired`. `held` counts the runs that are kept out of it by a
    dependency, a time or their sweep. Counts and use cover only the runs that the caller may read.
    """
    services, caller = services_of(request), caller_of(request)
    visible = [
        each
        for each in services.context.database.read(_summaries, caller).values()
        if any(not grant.queues or each.name in grant.queues for grant in caller.grants)
    ]
    problems = services.catalog.snapshot.queue_problems if caller.holds_everywhere(Role.VIEWER) else []
    return json_response(Queues(visible, list(map(str, problems))))


@router.post(QUEUES_PATH + "/{name}/pause", **documented(QueueSummary))
@operates_fleet
def pause_queue(request: Request, name: str) -> Response:
    """It goes on accepting runs, and starts none. Those that have a shard are left alone."""
    return _set_paused(request, name, is_paused=True)


@router.post(QUEUES_PATH + "/{name}/resume", **documented(QueueSummary))
@operates_fleet
def resume_queue(request: Request, name: str) -> Response:
    """Ends a pause."""
    return _set_paused(request, name, is_paused=False)


def _set_paused(request: Request, name: str, *, is_paused: bool) -> Response:
    context = services_of(request).context
    if name not in (known := context.database.read(queues.loads, [])):
        raise NotFound(f"There is no queue '{name[:253]}'.{suggest(name, known)}")
    context.database.write(queues.set_paused, name, is_paused)
    log.info("queue_paused" if is_paused else "queue_resumed", queue=name, by=caller_of(request).title)
    context.notifier.notify(Controller.SCHEDULE)
    return json_response(context.database.read(_summaries, ANYONE, name)[name])


def _summaries(tx: Transaction, reader: Caller, even_if_gone: str | None = None) -> dict[str, QueueSummary]:
    loads = queues.loads(tx, shard_queries.loads(tx))
    if reader.holds_everywhere(Role.VIEWER):
        backlogs, held = waiting.backlogs(tx), gates.counts_by_queue(tx)
    else:
        backlogs, held = _visible_backlogs(tx, reader)
        visible = list(usage.under_quota(tx, reader))
        for name, queue in loads.items():
            queue.used = total(each.requests for each in visible if each.queue == name)
    return {
        name: _summary(queue, backlogs.get(name), held[name])
        for name, queue in loads.items()
        if not queue.is_retired or queue.used or name in backlogs or held[name] or name == even_if_gone
    }


def _visible_backlogs(tx: Transaction, reader: Caller) -> tuple[dict[str, waiting.Backlog], Counter[str]]:
    """With the number of held runs in each queue."""
    backlogs: dict[str, waiting.Backlog] = {}
    held: Counter[str] = Counter()
    for each in usage.unplaced(tx, reader):
        if each.is_held:
            held[each.queue] += each.count
        else:
            so_far = backlogs.get(each.queue, waiting.Backlog(0, each.since))
            backlogs[each.queue] = waiting.Backlog(so_far.runs + each.count, min(so_far.since, each.since))
    return backlogs, held


def _summary(queue: QueueLoad, backlog: waiting.Backlog | None, held: int) -> QueueSummary:
    return QueueSummary(
        name=queue.name,
        state="paused" if queue.is_paused else "retired" if queue.is_retired else "open",
        weight=queue.weight,
        waiting=backlog.runs if backlog else 0,
        held=held,
        waiting_since=timestamp(backlog.since) if backlog else None,
        running=queue.used[PODS],
        max_running=queue.limits.get(PODS),
        used=_resources(queue.used),
        quota=_resources(queue.limits),
    )


def _resources(amounts: Amounts) -> dict[str, str]:
    return quantities_of({name: amount for name, amount in sorted(amounts.items()) if name != PODS})
