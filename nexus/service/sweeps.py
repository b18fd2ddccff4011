"""Starts and resumes sweeps, and reports their progress and their failures."""

import uuid
from typing import Annotated

from msgspec import Meta, Struct

from nexus.access.destinations import check_notify
from nexus.access.rights import ANYONE, Caller
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.errors import Conflict, Forbidden, InvalidRequest, NotFound
from nexus.runs.notifications import Notify
from nexus.runs.records import Sweep
from nexus.runs.sweeps import Resume
from nexus.runs.text.causes import gist_of
from nexus.runs.text.failure_groups import shared_causes
from nexus.runtime.context import Context, Controller
from nexus.service.submit.attachments import own_archive
from nexus.service.submit.sources import current_sources
from nexus.service.tenancy import visible_templates
from nexus.store.queries import notifications, sweeps
from nexus.store.queries.fleet import queues
from nexus.store.queries.outputs import provenance
from nexus.store.queries.short_ids import full_sweep_id
from nexus.store.queries.sweeps import IMAGE, TEMPLATE, Progress, Row, SweepStart
from nexus.store.transitions.gate import start_sweep

LAST = "last"
CODE = "its code"
MAX_FAILURES_SORTED = 10_000
MIN_ROWS_FOR_PACE = 3
MIN_OVERDUE_SECONDS = 60
MAX_GROUPS = 50
MAX_EXAMPLES = 20


class Wanted(Struct, frozen=True):
    """The sweep that a caller asks for."""

    algorithm: str
    id: str | None
    name: str | None
    rows: int | None
    max_parallel: int | None
    resume_key: str | None
    resume: Resume | None  # None starts a new sweep, which takes the key over.
    request_digest: str | None
    is_by_run: bool
    code_version: str | None = None
    notify: Notify | None = None


class Example(Struct):
    row: int
    id: str


class FailureGroup(Struct):
    stage: str
    kind: str | None
    cause: Annotated[
        str, Meta(description="The cause that these rows share. A number that differs among them is `…`.")
    ]
    count: int
    examples: list[Example]


def start_or_resume(context: Context, catalog: CatalogSnapshot, caller: Caller, wanted: Wanted) -> Sweep:
    visible = visible_templates(caller, catalog, context.database.read(queues.tenants))
    if wanted.algorithm not in catalog.templates:
        raise InvalidRequest(catalog.why_no_template(wanted.algorithm, visible))
    if visible is not None and wanted.algorithm not in visible:
        raise Forbidden(f"None of the queues of {caller} may run {wanted.algorithm}.")
    if wanted.id == LAST:
        raise InvalidRequest(f"`id` cannot be `{LAST}`, which names a caller's latest sweep.")
    if wanted.notify:
        if wanted.rows is None:
            raise InvalidRequest("`notify` needs `rows`, which tells when the sweep has finished.")
        check_notify(wanted.notify, context.destinations, caller)
    new = Sweep(
        0,
        wanted.id or str(uuid.uuid4()),
        wanted.algorithm,
        wanted.name,
        wanted.rows,
        wanted.max_parallel,
        caller.title,
        context.database.clock(),
    )
    key = wanted.resume_key and f"{caller.title or ''}\n{wanted.algorithm}\n{wanted.resume_key}"
    versions = _versions_of(context, catalog, wanted) if key else {}
    start = SweepStart(key, wanted.resume, wanted.request_digest, versions, wanted.is_by_run)
    sweep = context.database.write(start_sweep, new, start)
    if (sweep.owner, sweep.algorithm) != (new.owner, new.algorithm):
        raise Conflict(f"There is another sweep with the id {sweep.id}.")
    if wanted.rows not in (None, sweep.rows) and sweep.rows is not None:
        raise Conflict(f"This key is that of sweep {sweep.id}, which has {sweep.rows:,} rows.")
    if wanted.notify:
        context.write(notifications.watch_sweep, sweep, wanted.notify)
    context.notifier.notify(Controller.GATES)
    return sweep


def page_of_sweeps(
    context: Context, reader: Caller, limit: int, cursor: str | None
) -> tuple[list[Sweep], str | None]:
    """Return a page of sweeps, newest first, and the next page's cursor if there are more."""
    found = context.database.read(sweeps.newest, reader, limit + 1, int(cursor) if cursor else None)
    return found[:limit], str(found[limit - 1].seq) if len(found) > limit else None


def sweep_to_read(context: Context, caller: Caller, sweep_id: str) -> Sweep:
    sweep_id = context.database.read(full_sweep_id, sweep_id, caller)
    sweep = context.database.read(sweeps.get, sweep_id)
    if sweep is None:
        raise NotFound(f"There is no sweep {sweep_id[:64]}. `nexus sweeps` shows the ids.")
    if not context.database.read(sweeps.is_visible, sweep_id, caller):
        raise Forbidden(f"{caller} may not read sweep {sweep_id}.")
    return sweep


def sweep_to_extend(context: Context, caller: Caller, sweep_id: str) -> Sweep:
    sweep = sweep_to_read(context, caller, sweep_id)
    if sweep.owner != caller.title:
        raise Forbidden(f"Only the caller who started sweep {sweep_id} may add rows to it.")
    return sweep


def named(context: Context, caller: Caller, name: str) -> Sweep:
    """Return the sweep with this id or, for `last`, the sweep that the caller last started or resumed."""
    if name != LAST:
        return sweep_to_read(context, caller, name)
    if sweep := context.database.read(sweeps.latest_of, caller.title):
        return sweep
    raise NotFound(f"You have started no sweep, so `{LAST}` names none. `nexus sweeps` shows the ids.")


def progress_of(context: Context, reader: Caller, sweep: Sweep) -> tuple[int, Progress]:
    """Return the sweep's number of rows and its progress, as far as the reader may see them."""
    progress = context.database.read(sweeps.progress, sweep.id, reader)
    # The announced number would tell how many rows there are that the caller may not read.
    has_hidden_rows = not (reader.reads_all_runs or sweep.owner == reader.title) and (
        context.database.read(sweeps.progress, sweep.id, ANYONE).submitted > progress.submitted
    )
    return progress.submitted if has_hidden_rows else max(sweep.rows or 0, progress.submitted), progress


def seconds_left(context: Context, sweep: Sweep, progress: Progress) -> float | None:
    """Go by the recent pace or, if rows take too long to show one, by the pace since the start."""
    now = context.database.clock()
    age, left = now - sweep.created_at, progress.submitted - progress.finished
    computed = progress.finished - progress.reused
    if not left or progress.submitted < (sweep.rows or 0):
        return None
    if progress.recent >= MIN_ROWS_FOR_PACE:
        estimate = left * min(age, sweeps.RECENT_SECONDS) / progress.recent
    elif computed >= MIN_ROWS_FOR_PACE and progress.executing:
        estimate = left * age / computed
    else:
        return None
    # If all of the rows should have ended since the last one did, the pace says nothing about them.
    return None if now - progress.last_finished_at > max(estimate, MIN_OVERDUE_SECONDS) else estimate


def failure_groups(context: Context, reader: Caller, sweep: Sweep) -> list[FailureGroup]:
    """Group the sweep's failed rows by their cause, with the largest group first."""
    rows = context.database.read(sweeps.failed_rows, sweep.id, reader, MAX_FAILURES_SORTED)
    gists = [gist_of(failed.cause, failed.ending, failed.kind) for failed in rows]
    causes, groups = shared_causes(gists), dict[tuple[str, str | None, str], FailureGroup]()
    for failed, gist in zip(rows, gists, strict=True):
        key = failed.stage, failed.kind, causes[gist]
        group = groups.setdefault(key, FailureGroup(*key, 0, []))
        group.count += 1
        if len(group.examples) < MAX_EXAMPLES:
            group.examples.append(Example(failed.row, failed.id))
    return sorted(groups.values(), key=lambda group: -group.count)[:MAX_GROUPS]


def rows_after(context: Context, reader: Caller, sweep: Sweep, after_row: int, limit: int) -> list[Row]:
    return context.database.read(sweeps.rows_after, sweep.id, reader, after_row, limit)


def _versions_of(context: Context, catalog: CatalogSnapshot, wanted: Wanted) -> dict[str, str | None]:
    code = wanted.code_version
    try:
        configuration = catalog.configuration(wanted.algorithm, None)
    except InvalidRequest:  # The template's workgroup is missing, but the rows may name another.
        return {CODE: code}
    if configuration.ships_code and not code:
        code = own_archive(configuration).sha256
    image = context.database.read(provenance.latest_digest, configuration.spec.container.reference)
    sources = current_sources(context, configuration).versions
    return {**sources, TEMPLATE: configuration.id, CODE: code, IMAGE: image}
