"""Cancelling, retrying, releasing, deleting and awaiting many runs at once."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated

import structlog
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, structs

from nexus.api.auth.policy import caller_of, changes_runs, deletes_runs, reads_runs, releases_runs
from nexus.api.openapi import PROBLEMS, documented
from nexus.api.requests import MAX_DEPENDENCIES, Body, CancelRequest, Id, Ids, Name, Tag
from nexus.api.responses import json_response
from nexus.api.routes.runs import RUNS_PATH, Wait
from nexus.api.services import await_end, services_of
from nexus.api.short_ids import RunId, full_run_ids, with_full_ids
from nexus.api.submitting import admit, charge_for
from nexus.api.views.runs import Accepted, RunSummary, summaries_of
from nexus.errors import Forbidden, InvalidRequest, NexusError, NotFound
from nexus.runs import outcomes
from nexus.runs.records import Run
from nexus.runs.stages import FAILURES, UNFINISHED, Stage
from nexus.runtime.context import Controller
from nexus.service.cancel import cancel_all
from nexus.service.deletion import delete_runs
from nexus.service.permissions import require_managing, require_releasing
from nexus.service.retry import retry
from nexus.store.database import Transaction
from nexus.store.queries import dependencies, runs
from nexus.store.queries.runs import RunFilter
from nexus.store.transitions import restored

log = structlog.get_logger()
router = APIRouter(tags=["runs"], responses=PROBLEMS)

PAGE = 1000


class Selection(Body, forbid_unknown_fields=True):
    """Either `ids`, or any of the filters, which must all hold."""

    ids: Annotated[list[Id], Meta(max_length=PAGE)] = []
    sweep: Id | None = None
    tag: Tag | None = None
    algorithm: Name | None = None
    queue: Name | None = None
    parent: Id | None = None
    stages: list[Stage] = []
    held: Annotated[bool, Meta(description="Only runs that are held since a restore.")] = False
    cursor: Annotated[str, Meta(pattern=r"^[0-9]{1,18}-[0-9]{1,18}$")] | None = None

    def as_filter(self, defaults: RunFilter) -> RunFilter:
        given = RunFilter(
            self.algorithm,
            None,
            self.tag,
            self.parent,
            self.sweep,
            self.queue,
            tuple(self.stages),
            False,
            self.held,
        )
        if bool(self.ids) == (given != RunFilter()):
            raise InvalidRequest(
                "Give either ids, or some of sweep, tag, algorithm, queue, parent, stages and held."
            )
        return structs.replace(
            given,
            stages=given.stages or defaults.stages,
            only_latest=defaults.only_latest,
            only_held=given.only_held or defaults.only_held,
        )


class CancelSelection(CancelRequest):
    runs: Selection | None = None


class PlainSelection(Body, forbid_unknown_fields=True):
    runs: Selection | None = None


class Handled(Struct, rename="camel"):
    done: Annotated[dict[str, str], Meta(description="By run: its retry's id, or else its stage.")]
    refused: Annotated[dict[str, str], Meta(description="By run: why.")]
    next_cursor: Annotated[
        str | None, Meta(description="Send the request again with this, until it is null.")
    ]


class Awaited(Body, forbid_unknown_fields=True):
    ids: Ids


@router.post(f"{RUNS_PATH}/cancel", **documented(Handled, body=CancelSelection))
@changes_runs
async def cancel_runs(request: Request) -> Response:
    """Up to 1,000 in one commit. The newest go first, so that no run starts in a slot which this frees."""
    body = await services_of(request).bodies.decode(request, CancelSelection)
    return json_response(await asyncio.to_thread(_cancel, request, body))


@router.post(f"{RUNS_PATH}/retry", **documented(Handled, body=PlainSelection))
@changes_runs
async def retry_runs(request: Request) -> Response:
    """Up to 1,000, oldest first. A filter without `stages` takes those that failed or were cancelled."""
    admit(request)
    body = await services_of(request).bodies.decode(request, PlainSelection)
    handled = await asyncio.to_thread(_retry, request, body.runs or Selection())
    charge_for(request, len(handled.done))
    return json_response(handled)


@router.post(f"{RUNS_PATH}/release", **documented(Handled, body=PlainSelection))
@releases_runs
async def release_runs(request: Request) -> Response:
    """Lets up to 1,000 runs go on that are held since a restore."""
    body = await services_of(request).bodies.decode(request, PlainSelection)
    return json_response(await asyncio.to_thread(_release, request, body.runs or Selection()))


@router.post(f"{RUNS_PATH}/delete", **documented(Handled, body=PlainSelection))
@deletes_runs
async def delete_finished_runs(request: Request) -> Response:
    """Deletes up to 1,000 finished runs for good, newest first. One that another run needs is refused."""
    body = await services_of(request).bodies.decode(request, PlainSelection)
    return json_response(await asyncio.to_thread(_delete, request, body.runs or Selection()))


@router.post(RUNS_PATH + "/{run_id}/retry", **documented(Accepted, 202))
@changes_runs
async def retry_run(request: Request, run_id: RunId) -> Response:
    """A new run with the same request. Asking again gives the same one. 409 unless it has finished."""
    services, caller = services_of(request), admit(request)
    run = await asyncio.to_thread(services.run_to_change, request, run_id)
    answer = (await asyncio.to_thread(retry, services.context, services.intake, caller, [run]))[run_id]
    if isinstance(answer, NexusError):
        raise answer
    return json_response(Accepted(answer), 202)


@router.post(f"{RUNS_PATH}/finished", **documented(list[RunSummary], body=Awaited))
@reads_runs
async def await_any(request: Request, wait: Wait = 0) -> Response:
    """Up to 1,000 of these runs that have finished. With `wait`, as soon as one has."""
    services = services_of(request)
    ids = await asyncio.to_thread(full_run_ids, request, (await services.bodies.decode(request, Awaited)).ids)
    with services.waiters.expecting(*ids) as any_finished:
        if not (found := await asyncio.to_thread(_finished, request, ids)) and wait and ids:
            await await_end(request, any_finished, wait)
            found = await asyncio.to_thread(_finished, request, ids) if any_finished.is_set() else []
    return json_response(found)


def _finished(request: Request, ids: Sequence[str]) -> list[RunSummary]:
    services = services_of(request)
    database = services.context.database
    has_finished = database.read(runs.visible_among, ids, caller_of(request))
    if unknown := [run_id for run_id in ids if run_id not in has_finished]:
        raise NotFound(f"There is no run {unknown[0]} that you may read.")
    found = database.read(runs.get_many, [run_id for run_id in ids if has_finished[run_id]][:PAGE])
    return summaries_of(
        services, sorted(found.values(), key=lambda run: run.finished_at or 0), caller_of(request)
    )


def _cancel(request: Request, body: CancelSelection) -> Handled:
    context, caller, selection = services_of(request).context, caller_of(request), body.runs or Selection()
    found, handled = _select(request, selection, RunFilter(stages=UNFINISHED), newest_first=True)
    allowed = _permitted(found, partial(require_managing, context.database, caller), handled)
    outcome = outcomes.cancelled(
        body.initiator or caller.title or "anonymous", body.reason or "none given", caller.title
    )
    cancel_all(context, allowed, outcome, body.propagation)
    handled.done = {run.id: run.stage for run in context.database.read(runs.get_many, allowed).values()}
    return handled


def _retry(request: Request, selection: Selection) -> Handled:
    services = services_of(request)
    unsuccessful = RunFilter(stages=(*FAILURES, Stage.CANCELLED), only_latest=True)
    found, handled = _select(request, selection, unsuccessful, newest_first=False)
    for run_id, answer in retry(services.context, services.intake, caller_of(request), found).items():
        (handled.done if isinstance(answer, str) else handled.refused)[run_id] = str(answer)
    return handled


def _release(request: Request, selection: Selection) -> Handled:
    context, caller = services_of(request).context, caller_of(request)
    found, handled = _select(request, selection, RunFilter(only_held=True), newest_first=True)
    allowed = _permitted(found, partial(require_releasing, caller), handled)
    released = set(context.database.write(restored.release, allowed, caller.title))
    context.notifier.notify(Controller.GATES)
    handled.done = {run.id: run.stage for run in found if run.id in released}
    handled.refused |= {run_id: f"Run {run_id} is not held." for run_id in allowed if run_id not in released}
    return handled


def _delete(request: Request, selection: Selection) -> Handled:
    context, caller = services_of(request).context, caller_of(request)
    found, handled = _select(request, selection, RunFilter(), newest_first=True)
    allowed = _permitted(found, partial(require_managing, context.database, caller), handled)
    handled.refused |= delete_runs(context, allowed)
    handled.done = {run.id: run.stage for run in found if run.id not in handled.refused}
    log.info("runs_deleted", count=len(handled.done), by=caller.title)
    return handled


def _permitted(found: Sequence[Run], require: Callable[[Run], None], handled: Handled) -> list[str]:
    for run in found:
        try:
            require(run)
        except Forbidden as error:
            handled.refused[run.id] = str(error)
    return [run.id for run in found if run.id not in handled.refused]


def _select(
    request: Request, selection: Selection, defaults: RunFilter, *, newest_first: bool
) -> tuple[list[Run], Handled]:
    """The cursor is the range still to go through. Runs that arrive meanwhile lie beyond it."""
    database, caller = services_of(request).context.database, caller_of(request)
    matching = with_full_ids(request, selection.as_filter(defaults))
    if ids := full_run_ids(request, selection.ids):
        by_id = database.read(runs.get_many, ids)
        unknown = {run_id: f"There is no run {run_id}." for run_id in ids if run_id not in by_id}
        if not newest_first and database.read(_how_many_fit, list(by_id.values())) < len(by_id):
            raise InvalidRequest(f"Together they come after more than {MAX_DEPENDENCIES:,} runs. Send fewer.")
        return list(by_id.values()), Handled({}, unknown, None)
    start, stop = (
        map(int, selection.cursor.split("-")) if selection.cursor else (0, database.read(runs.next_seq))
    )
    if newest_first:
        found = database.read(runs.newest, matching, PAGE, stop, caller)
    else:
        found = database.read(runs.oldest, matching, PAGE, range(start, stop), caller)
    fitting = len(found) if newest_first else database.read(_how_many_fit, found)
    if fitting == len(found) < PAGE:
        return found, Handled({}, {}, None)
    del found[fitting:]
    last = found[-1].seq
    return found, Handled({}, {}, f"{start}-{last}" if newest_first else f"{last + 1}-{stop}")


def _how_many_fit(tx: Transaction, to_retry: Sequence[Run]) -> int:
    sizes = (dependencies.count_of(tx, run.id) if run.has_dependencies else 0 for run in to_retry)
    return bisect_right(list(accumulate(sizes)), MAX_DEPENDENCIES)
