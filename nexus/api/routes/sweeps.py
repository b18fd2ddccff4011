"""`/api/v1/sweeps`."""

import asyncio
import uuid
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec import Meta, Struct

from nexus.access.rights import ANYONE
from nexus.api.auth.policy import caller_of, changes_runs, reads_runs
from nexus.api.filters import Cursor
from nexus.api.openapi import PROBLEMS, documented
from nexus.api.requests import Body, Id, Name, RequiredName
from nexus.api.responses import json_response
from nexus.api.routes.runs import Wait
from nexus.api.services import services_of
from nexus.api.submitting import spawner_of
from nexus.errors import Conflict, Forbidden, InvalidRequest, NotFound
from nexus.runs.causes import gist_of
from nexus.runs.failure_groups import shared_causes
from nexus.runs.records import Sweep, timestamp
from nexus.runs.stages import Stage
from nexus.runtime.context import Controller
from nexus.service.submit.preparation import require_right
from nexus.service.submit.sources import current_sources
from nexus.store.queries import sweeps
from nexus.store.queries.short_ids import full_sweep_id
from nexus.store.queries.sweeps import TEMPLATE, Resume, SweepStart

router = APIRouter(tags=["sweeps"], responses=PROBLEMS)

SWEEPS_PATH = "/api/v1/sweeps"
LAST = "last"
MAX_ROWS = 2**31 - 1
MAX_FAILURES_SORTED = 10_000
MAX_GROUPS = 50
MAX_EXAMPLES = 20


class SweepRequest(Body, forbid_unknown_fields=True):
    algorithm: RequiredName
    id: Annotated[Id, Meta(description="Choose a random one, and the request is safe to repeat.")] | None = (
        None
    )
    name: Name | None = None
    rows: Annotated[int, Meta(ge=0, le=MAX_ROWS, description="How many there will be.")] | None = None
    max_parallel: Annotated[int, Meta(ge=1, le=MAX_ROWS)] | None = None
    resume_key: (
        Annotated[RequiredName, Meta(description="Gives your last sweep with this key, if any.")] | None
    ) = None
    resume: Annotated[Resume, Meta(description="When the key gives that sweep, and not a new one.")] = (
        Resume.ALWAYS
    )
    request_digest: (
        Annotated[RequiredName, Meta(description="Your digest of its rows. The key is refused with another.")]
        | None
    ) = None
    new: Annotated[bool, Meta(description="Start afresh even so, and take the key over.")] = False


class SweepSummary(Struct, rename="camel"):
    id: str
    algorithm: str
    name: str | None
    owner: str | None
    created_at: str
    max_parallel: int | None
    rows: Annotated[int, Meta(description="As announced, or as submitted if that is more.")]
    submitted: int
    finished: int
    reused: Annotated[int, Meta(description="How many rows reuse an earlier run's result.")]
    stages: Annotated[dict[Stage, int], Meta(description="Of each row's latest run.")]


class SweepPage(Struct, rename="camel"):
    items: list[SweepSummary]
    next_cursor: str | None


class Example(Struct):
    row: int
    id: str


class FailureGroup(Struct):
    stage: str
    kind: str | None
    cause: Annotated[str, Meta(description="True of each row. A number that differs among them is `…`.")]
    count: int
    examples: list[Example]


@router.post(SWEEPS_PATH, **documented(SweepSummary, body=SweepRequest))
@changes_runs
async def start_sweep(request: Request) -> Response:
    """Starts or resumes a sweep, whose rows then go to `runs/batch`. A `maxParallel` replaces its own."""
    context, caller = services_of(request).context, caller_of(request)
    body = await services_of(request).bodies.decode(request, SweepRequest)
    require_right(caller, body.algorithm, None)
    services_of(request).catalog.snapshot.require_template(body.algorithm)
    if body.id == LAST:
        raise InvalidRequest(f"`id` cannot be `{LAST}`, which names a caller's latest sweep.")
    wanted = Sweep(
        0,
        body.id or str(uuid.uuid4()),
        body.algorithm,
        body.name,
        body.rows,
        body.max_parallel,
        caller.title,
        context.database.clock(),
    )
    key = body.resume_key and f"{caller.title or ''}\n{body.algorithm}\n{body.resume_key}"
    start = SweepStart(
        key,
        None if body.new else body.resume,
        body.request_digest,
        await asyncio.to_thread(_versions_of, request, body.algorithm) if key else {},
        is_by_run=spawner_of(request) is not None,
    )
    sweep = await asyncio.to_thread(context.database.write, sweeps.start_or_resume, wanted, start)
    if (sweep.owner, sweep.algorithm) != (wanted.owner, wanted.algorithm):
        raise Conflict(f"There is another sweep with the id {sweep.id}.")
    if body.rows not in (None, sweep.rows) and sweep.rows is not None:
        raise Conflict(f"This key is that of sweep {sweep.id}, which has {sweep.rows:,} rows.")
    context.notifier.notify(Controller.GATES)
    return json_response(await asyncio.to_thread(_summary, request, sweep))


@router.get(SWEEPS_PATH, **documented(SweepPage))
@reads_runs
def list_sweeps(
    request: Request, limit: Annotated[int, Query(ge=1, le=100)] = 20, cursor: Cursor = None
) -> Response:
    """Newest first."""
    database = services_of(request).context.database
    found = database.read(sweeps.newest, caller_of(request), limit + 1, int(cursor) if cursor else None)
    next_cursor = str(found[limit - 1].seq) if len(found) > limit else None
    return json_response(SweepPage([_summary(request, sweep) for sweep in found[:limit]], next_cursor))


@router.get(SWEEPS_PATH + "/{sweep}", **documented(SweepSummary))
@reads_runs
async def get_sweep(
    request: Request,
    sweep: str,
    wait: Wait = 0,
    finished: Annotated[
        int | None, Query(description="With `wait`: wait while this many have finished.")
    ] = None,
) -> Response:
    """With `wait`, as soon as more of its rows have finished than now, or than `finished`.

    `last` names the sweep that you last started or resumed.
    """
    feed = services_of(request).feed
    found, cursor = await asyncio.to_thread(_named_sweep, request, sweep), await feed.head()
    summary = await asyncio.to_thread(_summary, request, found)
    if wait and summary.finished < summary.submitted and finished in (None, summary.finished):
        await feed.after(cursor, lambda event: event.sweep_id == found.id and event.stage.is_final, wait)
        summary = await asyncio.to_thread(_summary, request, found)
    return json_response(summary)


@router.get(SWEEPS_PATH + "/{sweep}/failures", **documented(list[FailureGroup]))
@reads_runs
def group_failures(request: Request, sweep: str) -> Response:
    """Its first 10,000 failed rows, in up to 50 groups by cause, the commonest first."""
    database, sweep_id = services_of(request).context.database, _named_sweep(request, sweep).id
    rows = database.read(sweeps.failed_rows, sweep_id, caller_of(request), MAX_FAILURES_SORTED)
    gists = [gist_of(failed.cause, failed.ending, failed.kind) for failed in rows]
    causes, groups = shared_causes(gists), dict[tuple[str, str | None, str], FailureGroup]()
    for failed, gist in zip(rows, gists, strict=True):
        key = failed.stage, failed.kind, causes[gist]
        group = groups.setdefault(key, FailureGroup(*key, 0, []))
        group.count += 1
        if len(group.examples) < MAX_EXAMPLES:
            group.examples.append(Example(failed.row, failed.id))
    return json_response(sorted(groups.values(), key=lambda group: -group.count)[:MAX_GROUPS])


def sweep_to_read(request: Request, sweep_id: str) -> Sweep:
    database = services_of(request).context.database
    sweep_id = database.read(full_sweep_id, sweep_id, caller_of(request))
    sweep = database.read(sweeps.get, sweep_id)
    if sweep is None:
        raise NotFound(f"There is no sweep {sweep_id[:64]}. `nexus sweeps` shows the ids.")
    if not database.read(sweeps.is_visible, sweep_id, caller_of(request)):
        raise Forbidden(f"{caller_of(request)} may not read sweep {sweep_id}.")
    return sweep


def sweep_to_extend(request: Request, sweep_id: str) -> Sweep:
    sweep = sweep_to_read(request, sweep_id)
    if sweep.owner != caller_of(request).title:
        raise Forbidden(f"Only the caller who started sweep {sweep_id} may add rows to it.")
    return sweep


def _named_sweep(request: Request, name: str) -> Sweep:
    if name != LAST:
        return sweep_to_read(request, name)
    if sweep := services_of(request).context.database.read(sweeps.latest_of, caller_of(request).title):
        return sweep
    raise NotFound(f"You have started no sweep, so `{LAST}` names none. `nexus sweeps` shows the ids.")


def _versions_of(request: Request, algorithm: str) -> dict[str, str | None]:
    services = services_of(request)
    try:
        configuration = services.catalog.snapshot.configuration(algorithm, None)
    except InvalidRequest:  # Its workgroup is missing, but the rows may name another.
        return {}
    return {**current_sources(services.context, configuration).versions, TEMPLATE: configuration.id}


def _summary(request: Request, sweep: Sweep) -> SweepSummary:
    database, caller = services_of(request).context.database, caller_of(request)
    progress = database.read(sweeps.progress, sweep.id, caller)
    # The announced number would tell how many rows there are that the caller may not read.
    has_hidden_rows = not (caller.reads_all_runs or sweep.owner == caller.title) and (
        database.read(sweeps.progress, sweep.id, ANYONE).submitted > progress.submitted
    )
    return SweepSummary(
        id=sweep.id,
        algorithm=sweep.algorithm,
        name=sweep.name,
        owner=sweep.owner,
        created_at=timestamp(sweep.created_at),
        max_parallel=sweep.max_parallel,
        rows=progress.submitted if has_hidden_rows else max(sweep.rows or 0, progress.submitted),
        submitted=progress.submitted,
        finished=progress.finished,
        reused=progress.reused,
        stages={stage: progress.stages[stage] for stage in Stage if stage in progress.stages},
    )
