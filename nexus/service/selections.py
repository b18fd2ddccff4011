"""Cancels, retries, releases or deletes the runs that a caller selects, one page at a time."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import structlog
from msgspec import Struct, structs

from nexus.access.rights import Caller
from nexus.errors import Forbidden, InvalidRequest
from nexus.runs import outcomes
from nexus.runs.filters import RunFilter
from nexus.runs.records import MAX_DEPENDENCIES, Run
from nexus.runs.stages import FAILURES, UNFINISHED, Propagation, Stage
from nexus.runtime.context import Context
from nexus.service.cancel import cancel_all
from nexus.service.deletion import delete_runs
from nexus.service.fleet.changes import changes_to_runs
from nexus.service.permissions import require_managing, require_releasing
from nexus.service.reading.short_ids import full_run_ids, with_full_ids
from nexus.service.retry import retry as retry_runs
from nexus.service.submit.intake import Intake
from nexus.store.database import Transaction
from nexus.store.queries import runs, sweeps
from nexus.store.queries.fleet import changes
from nexus.store.queries.relations import dependencies
from nexus.store.transitions import restore

log = structlog.get_logger()

PAGE = 1000


class Selected(Struct, frozen=True):
    """The runs with these ids or, if there are no ids, the runs that match the filter."""

    ids: Sequence[str]
    matching: RunFilter
    cursor: str | None


class Page(Struct):
    """What became of each run of one page, by the run's id."""

    done: dict[str, str]  # The value is the id of the run's retry, or else the run's stage.
    refused: dict[str, str]  # The value is the reason.
    next_cursor: str | None


def cancel(
    context: Context, caller: Caller, selected: Selected, outcome: outcomes.Outcome, propagation: Propagation
) -> Page:
    found, page = _select(context, caller, selected, RunFilter(stages=UNFINISHED), newest_first=True)
    allowed = _permitted(found, partial(require_managing, context.database, caller), page)
    cancel_all(context, caller, allowed, outcome, propagation)
    page.done = {
        run.id: run.stage
        for run in context.database.read(runs.get_many, [run.id for run in allowed]).values()
    }
    return page


def retry(context: Context, intake: Intake, caller: Caller, selected: Selected) -> Page:
    unsuccessful = RunFilter(stages=(*FAILURES, Stage.CANCELLED), only_latest=True)
    found, page = _select(context, caller, selected, unsuccessful, newest_first=False)
    for run_id, answer in retry_runs(context, intake, caller, found).items():
        (page.done if isinstance(answer, str) else page.refused)[run_id] = str(answer)
    return page


def release(context: Context, caller: Caller, selected: Selected) -> Page:
    """Ungate the runs that have been held since the database was restored."""
    found, page = _select(context, caller, selected, RunFilter(only_held=True), newest_first=True)
    allowed = _permitted(found, partial(require_releasing, caller), page)

    def apply(tx: Transaction) -> set[str]:
        released = set(restore.release(tx, [run.id for run in allowed], caller.title))
        changes.record(
            tx, *changes_to_runs(caller, "release", (run for run in allowed if run.id in released))
        )
        return released

    released = context.write(apply)
    page.done = {run.id: run.stage for run in found if run.id in released}
    page.refused |= {run.id: f"Run {run.id} is not held." for run in allowed if run.id not in released}
    return page


def delete(context: Context, caller: Caller, selected: Selected) -> Page:
    found, page = _select(context, caller, selected, RunFilter(), newest_first=True)
    allowed = _permitted(found, partial(require_managing, context.database, caller), page)
    matching = selected.matching
    # The other filters select a sweep's completed rows too, though perhaps on a later page.
    if selected.ids or matching.stages or matching.statuses or matching.since or matching.until:
        page.refused |= context.database.read(_failures_to_keep, allowed)
    page.refused |= delete_runs(context, caller, [run for run in allowed if run.id not in page.refused])
    page.done = {run.id: run.stage for run in found if run.id not in page.refused}
    log.info("runs_deleted", count=len(page.done), by=caller.title)
    return page


def _failures_to_keep(tx: Transaction, going: Sequence[Run]) -> dict[str, str]:
    """Return, with the reason, the failed and cancelled rows without which a sweep could look successful."""
    run_ids = {run.id for run in going}
    rows = {
        run.id: run.sweep_id
        for run in going
        if run.sweep_id and not run.retried_by and run.stage in (*FAILURES, Stage.CANCELLED)
    }
    kept = {each for each in set(rows.values()) if sweeps.has_row_that_may_succeed(tx, each, run_ids)}
    return {
        run_id: f"Sweep {sweep_id} would look successful without its failed and cancelled rows. "
        "Retry them, or delete the whole sweep."
        for run_id, sweep_id in rows.items()
        if sweep_id in kept
    }


def _permitted(found: Sequence[Run], require: Callable[[Run], None], page: Page) -> list[Run]:
    for run in found:
        try:
            require(run)
        except Forbidden as error:
            page.refused[run.id] = str(error)
    return [run for run in found if run.id not in page.refused]


def _select(
    context: Context, caller: Caller, selected: Selected, defaults: RunFilter, *, newest_first: bool
) -> tuple[list[Run], Page]:
    """Read the next page of runs.

    The cursor is the range of sequence numbers that is still to be read. Runs that arrive meanwhile lie
    beyond that range, so they are never selected.
    """
    database = context.database
    matching = structs.replace(
        with_full_ids(context, caller, selected.matching),
        stages=selected.matching.stages or (() if selected.matching.statuses else defaults.stages),
        only_latest=defaults.only_latest,
        only_held=selected.matching.only_held or defaults.only_held,
    )
    if ids := full_run_ids(context, caller, selected.ids):
        by_id = database.read(runs.get_many, ids)
        unknown = {run_id: f"There is no run {run_id}." for run_id in ids if run_id not in by_id}
        if not newest_first and database.read(_how_many_fit, list(by_id.values())) < len(by_id):
            raise InvalidRequest(f"Together they come after more than {MAX_DEPENDENCIES:,} runs. Send fewer.")
        return list(by_id.values()), Page({}, unknown, None)
    start, stop = (
        map(int, selected.cursor.split("-")) if selected.cursor else (0, database.read(runs.next_seq))
    )
    if newest_first:
        found = database.read(runs.newest, matching, PAGE, stop, caller)
    else:
        found = database.read(runs.oldest, matching, PAGE, range(start, stop), caller)
    fitting = len(found) if newest_first else database.read(_how_many_fit, found)
    if fitting == len(found) < PAGE:
        return found, Page({}, {}, None)
    del found[fitting:]
    last = found[-1].seq
    return found, Page({}, {}, f"{start}-{last}" if newest_first else f"{last + 1}-{stop}")


def _how_many_fit(tx: Transaction, to_retry: Sequence[Run]) -> int:
    """Return how many of these runs can be retried in one commit, given their dependencies."""
    sizes = (dependencies.count_of(tx, run.id) if run.has_dependencies else 0 for run in to_retry)
    return bisect_right(list(accumulate(sizes)), MAX_DEPENDENCIES)
