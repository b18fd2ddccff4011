"""The results of the runs and sweeps that a run comes after, a page at a time."""

from collections.abc import Iterator
from itertools import takewhile

from msgspec import Struct

from nexus.access.rights import ANYONE
from nexus.runs.records import SWEEP_PREFIX, Run
from nexus.runs.stages import Stage
from nexus.runtime.context import Context
from nexus.service.reading.links import result_link
from nexus.service.reading.outcomes import RunOutcome, outcomes_among
from nexus.store.database import Transaction
from nexus.store.queries import runs, sweeps
from nexus.store.queries.relations import dependencies

PAGE = 1000

Cursor = tuple[int, int]  # The position in the run's `after`, and in a sweep the last row that was read.


class InputPage(Struct, rename="camel"):
    items: list[RunOutcome]
    next_cursor: str | None
    has_sweep: bool


def page_of_inputs(context: Context, run: Run, cursor: Cursor) -> InputPage:
    """Return the next results. One that is too large for the page, or is not text, has a link instead."""
    read = context.database.read
    upstreams = read(dependencies.upstreams_of, run.id)
    run_ids, following = read(_page, upstreams, cursor)
    items = {
        each.id: each
        for each in outcomes_among(context, ANYONE, run_ids)
        if each.result or not each.result_stored
    }
    for run_id, each in read(runs.get_many, [run_id for run_id in run_ids if run_id not in items]).items():
        items[run_id] = RunOutcome(
            run_id, each.stage, each.has_stored_result, result_uri=result_link(context, each)
        )
    return InputPage(
        [items[run_id] for run_id in run_ids],
        following and "{}-{}".format(*following),
        any(each.startswith(SWEEP_PREFIX) for each in upstreams),
    )


def all_upstreams(context: Context, run: Run) -> Iterator[list[Run]]:
    upstreams = context.database.read(dependencies.upstreams_of, run.id)
    cursor: Cursor | None = (0, 0)
    while cursor:
        run_ids, cursor = context.database.read(_page, upstreams, cursor)
        by_id = context.database.read(runs.get_many, run_ids)
        yield [by_id[run_id] for run_id in run_ids if run_id in by_id]


def _page(tx: Transaction, upstreams: list[str], cursor: Cursor) -> tuple[list[str], Cursor | None]:
    position, row = cursor
    run_ids = list(takewhile(lambda each: not each.startswith(SWEEP_PREFIX), upstreams[position:][:PAGE]))
    position += len(run_ids)
    if not run_ids and position < len(upstreams):
        rows = sweeps.rows_after(tx, upstreams[position].removeprefix(SWEEP_PREFIX), ANYONE, row, PAGE)
        run_ids = list(filter(None, (_success_of(tx, each) for each in rows)))
        if len(rows) == PAGE:
            return run_ids, (position, rows[-1].row)
        position += 1
    return run_ids, (position, 0) if position < len(upstreams) else None


def _success_of(tx: Transaction, row: sweeps.Row) -> str | None:
    """A row that had succeeded may have been retried since, and still counts."""
    run: sweeps.Row | Run | None = row
    while run and run.stage != Stage.COMPLETED:
        run = runs.get(tx, run.retry_of) if run.retry_of else None
    return run.id if run else None
