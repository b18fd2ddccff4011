"""Schedules and their ticks, as a caller sees them."""

from collections.abc import Sequence
from itertools import islice

from nexus.access.rights import Caller, Role
from nexus.catalog.snapshot import CatalogSnapshot
from nexus.runs.records import timestamp
from nexus.runs.schedules.cron import in_words, times_after
from nexus.runs.schedules.records import Schedule, Tick, TickOutcome
from nexus.runs.schedules.views import ScheduleInfo, SchedulePage, TickInfo, TickPage
from nexus.runs.text.causes import gist_of
from nexus.runtime.context import Context
from nexus.service.schedules.managing import may_change
from nexus.service.schedules.owners import Owners, RightsWithdrawn
from nexus.store.database import Transaction
from nexus.store.queries import runs, schedules

NEXT_TIMES = 3
LATEST_TICKS = 5


def page_of_schedules(
    context: Context,
    owners: Owners,
    catalog: CatalogSnapshot,
    reader: Caller,
    limit: int,
    cursor: str | None,
    *,
    only_refused: bool,
) -> SchedulePage:
    found = context.database.read(schedules.page, reader, limit + 1, cursor or "", only_refused=only_refused)
    problems = []
    if reader.holds_everywhere(Role.VIEWER):
        problems = [str(each) for each in catalog.schedule_problems] + [
            f"the manifest of schedule {name}, because a caller's schedule has that name"
            for name in context.database.read(schedules.not_from_manifests, list(catalog.schedules))
        ]
    next_cursor = found[limit - 1].name if len(found) > limit else None
    return SchedulePage(describe(context, owners, catalog, reader, found[:limit]), next_cursor, problems)


def describe(
    context: Context,
    owners: Owners,
    catalog: CatalogSnapshot,
    reader: Caller,
    found: Sequence[Schedule],
    start: float | None = None,
    count: int = NEXT_TIMES,
) -> list[ScheduleInfo]:
    caller_of, now = owners.lookup(), context.database.clock()

    def info(schedule: Schedule) -> ScheduleInfo:
        definition = schedule.definition
        ticks = page_of_ticks(context, reader, schedule, LATEST_TICKS, None).items
        problem = schedule.pause_reason
        try:
            caller_of(schedule)
        except RightsWithdrawn as error:
            problem = str(error)
        if not problem and schedule.last_outcome == TickOutcome.REFUSED:
            problem = next((each.reason for each in ticks if each.outcome is TickOutcome.REFUSED), None)
        if schedule.is_from_manifest and (fault := catalog.fault_of_schedule(schedule.name)):
            problem = problem or (
                fault
                if reader.holds_everywhere(Role.VIEWER)
                else "An operator can see what is wrong with its manifest."
            )
        for name in definition.notify.to if definition.notify else ():
            if name not in context.destinations:
                problem = problem or f"Nobody is notified, because there is no destination '{name}'."
        times = times_after(definition.cron, definition.time_zone, now if start is None else start)
        is_paused = schedule.due_at is None
        return ScheduleInfo(
            name=schedule.name,
            spec=definition,
            description=in_words(definition.cron),
            state="paused" if is_paused else "active",
            reason=problem,
            next=[] if is_paused and start is None else list(map(timestamp, islice(times, count))),
            ticks=ticks,
            owner=schedule.owner,
            from_manifest=schedule.is_from_manifest,
            created_at=timestamp(schedule.created_at),
            may_change=may_change(reader, schedule),
        )

    return list(map(info, found))


def page_of_ticks(
    context: Context, reader: Caller, schedule: Schedule, limit: int, cursor: str | None
) -> TickPage:
    def read(tx: Transaction) -> TickPage:
        found = schedules.latest_ticks(tx, schedule.name, limit + 1, int(cursor) if cursor else None)
        shown = list(found.values())[:limit]
        by_id = runs.get_many(tx, [each.run_id for each in shown if each.run_id])

        def info(tick: Tick) -> TickInfo:
            run = by_id.get(tick.run_id or "")
            run = run if run and reader.holds(Role.VIEWER, run.algorithm, run.queue) else None
            return TickInfo(
                at=timestamp(tick.at),
                trigger=tick.trigger,
                outcome=tick.outcome,
                run=tick.run_id,
                stage=run.stage if run else None,
                status=run.status if run else None,
                reason=gist_of(run.failure_cause, run.failure_details, run.failure_kind) or None
                if run
                else tick.reason,
                retried_by=run.retried_by if run else None,
                count=tick.count,
                last_at=timestamp(tick.last_at) if tick.last_at and tick.count > 1 else None,
            )

        return TickPage(list(map(info, shown)), str(list(found)[limit - 1]) if len(found) > limit else None)

    return context.database.read(read)
