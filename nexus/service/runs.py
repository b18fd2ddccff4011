"""Finds, lists and reads runs for a caller, and changes a run's tag or priority."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from nexus.access.rights import Caller, Role
from nexus.errors import Conflict, Forbidden, NotFound
from nexus.runs.accounting.changes import FieldChange
from nexus.runs.filters import RunFilter
from nexus.runs.records import Attempt, Blob, Event, Run
from nexus.runs.stages import Stage
from nexus.runtime.context import Context, Controller
from nexus.service.fleet.changes import changes_to_runs, of_others
from nexus.service.permissions import may_manage, require_managing, require_reading
from nexus.store.database import Transaction
from nexus.store.queries import history, runs
from nexus.store.queries.fleet import changes
from nexus.store.queries.relations import dependencies
from nexus.store.transitions import edit
from nexus.templates.jobs.render import OwnerJob
from nexus.templates.overrides import why_forbidden

PAGE = 1000


class Details(Struct, frozen=True):
    """What is stored about a run beside the run's own record."""

    history: list[Event]
    payload: Blob
    attempts: list[Attempt]
    upstream_ids: list[str]
    may_change: bool


def find_run(context: Context, run_id: str, algorithm: str | None = None) -> Run:
    """Return the run without checking anyone's rights. The v1 protocol also names the run's algorithm."""
    run = context.database.read(runs.get, run_id)
    if run is None or algorithm not in (None, run.algorithm):
        raise NotFound(f"There is no run {run_id}" + (f" of {algorithm}." if algorithm else "."))
    return run


def run_to_read(context: Context, caller: Caller, run_id: str, algorithm: str | None = None) -> Run:
    run = find_run(context, run_id, algorithm)
    require_reading(context.database, caller, run)
    return run


def run_to_change(context: Context, caller: Caller, run_id: str, algorithm: str | None = None) -> Run:
    run = find_run(context, run_id, algorithm)
    require_managing(context.database, caller, run)
    return run


def page_of_runs(
    context: Context, reader: Caller, matching: RunFilter, limit: int, cursor: str | None
) -> tuple[list[Run], str | None]:
    """Return a page of matching runs, newest first, and the next page's cursor if there are more."""
    found = context.database.read(runs.newest, matching, limit + 1, int(cursor) if cursor else None, reader)
    return found[:limit], str(found[limit - 1].seq) if len(found) > limit else None


def runs_with_tag(context: Context, reader: Caller, tag: str) -> Iterator[Run]:
    before = None
    while page := context.database.read(runs.newest, RunFilter(tag=tag), PAGE, before, reader):
        yield from page
        before = page[-1].seq


def finished_among(context: Context, reader: Caller, run_ids: Sequence[str]) -> list[Run]:
    """Return up to a page of these runs that have finished, in the order in which they finished."""
    has_finished = context.database.read(runs.visible_among, run_ids, reader)
    if unknown := [run_id for run_id in run_ids if run_id not in has_finished]:
        raise NotFound(f"There is no run {unknown[0]} that you may read.")
    finished = [run_id for run_id in run_ids if has_finished[run_id]]
    found = context.database.read(runs.get_many, finished[:PAGE])
    return sorted(found.values(), key=lambda run: run.finished_at or 0)


def details_of(context: Context, reader: Caller, run: Run) -> Details:
    read = context.database.read
    return Details(
        history=read(history.of_run, run.id),
        payload=read(runs.payload, run),
        attempts=read(runs.attempts_of, run) if run.attempt else [],
        upstream_ids=read(dependencies.upstreams_of, run.id) if run.has_dependencies else [],
        may_change=may_manage(context.database, reader, run),
    )


def stored_result(context: Context, run: Run) -> Blob | None:
    """Return the result if the server holds one. Raise `Conflict` unless the run has completed."""
    if run.stage is not Stage.COMPLETED:
        raise Conflict(f"Run {run.id} is {run.stage}, and has no result. {run.failure_cause or ''}".rstrip())
    return context.database.read(runs.result, run.id)


def set_tag(context: Context, caller: Caller, run: Run, tag: str | None) -> None:
    """Replace the run's tag. An empty tag removes it."""

    def apply(tx: Transaction) -> None:
        edit.retag(tx, run.id, tag or None)
        _record_edit(tx, caller, run, FieldChange("tag", run.tag, tag or None))

    context.database.write(apply)


def set_priority(context: Context, caller: Caller, run: Run, priority: int) -> None:
    # Without this, a priority that was forbidden at submission could be set a moment later.
    operates_fleet = caller.holds_everywhere(Role.OPERATOR) and not caller.attempt
    if context.configuration(run.configuration_id).spec.dispatch.forbids("priority") and not operates_fleet:
        raise Forbidden(why_forbidden("priority"))

    def apply(tx: Transaction) -> bool:
        if is_waiting := edit.reprioritise(tx, run.id, priority):
            _record_edit(tx, caller, run, FieldChange("priority", run.priority, priority))
        return is_waiting

    if not context.database.write(apply):
        raise Conflict(f"Run {run.id} no longer waits in its queue, so its priority has no effect.")
    context.notifier.notify(Controller.SCHEDULE)


def _record_edit(tx: Transaction, caller: Caller, run: Run, field: FieldChange) -> None:
    if field.old != field.new:
        changes.record(tx, *changes_to_runs(caller, "edit", of_others(caller, [run]), [field]))


def owner_job_of(context: Context, run: Run, shard: str) -> OwnerJob | None:
    """Return the parent's Job, if it owns or would own the run's Job on this shard."""
    if run.parent is None:
        return None
    if run.dry_run:
        return OwnerJob(run.parent.run_id, run.parent.run_id)
    parent = context.database.read(runs.get, run.parent.run_id)
    if not (parent and parent.attempt and parent.attempt.job_uid and parent.attempt.shard == shard):
        return None
    if run.attempt and run.attempt.namespace != parent.attempt.namespace:
        return None
    launched_at = (run.attempt and run.attempt.launched_at) or context.database.clock()
    was_live = parent.attempt.ended_at is None or parent.attempt.ended_at > launched_at
    return OwnerJob(parent.attempt.id.job_name, parent.attempt.job_uid) if was_live else None
