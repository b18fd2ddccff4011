"""Reads the record of changes, and describes what an operator does to other people's runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nexus.access.rights import Caller
from nexus.runs.accounting.changes import Change, ChangeFilter, FieldChange
from nexus.runs.records import Run
from nexus.runtime.context import Context
from nexus.store.queries.fleet import changes

MAX_IDS = 20


def page_of_changes(
    context: Context, matching: ChangeFilter, limit: int, cursor: str | None
) -> tuple[list[Change], str | None]:
    found = context.database.read(changes.newest, matching, limit + 1, int(cursor) if cursor else None)
    return list(found.values())[:limit], str(list(found)[limit - 1]) if len(found) > limit else None


def of_others(caller: Caller, runs: Iterable[Run]) -> list[Run]:
    """Return the runs that the caller can change only as an operator."""
    return [] if caller.attempt else [run for run in runs if run.submitted_by != caller.name]


def changes_to_runs(
    caller: Caller, action: str, runs: Iterable[Run], fields: Sequence[FieldChange] = ()
) -> list[Change]:
    """Return one change for each submitter's runs of one algorithm in one queue."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.algorithm, run.queue, run.submitted_by].append(run.id)
    made = []
    for (algorithm, queue, submitter), ids in groups.items():
        facts = {
            "algorithm": algorithm,
            "queue": queue,
            "submitter": submitter,
            "ids": ids[:MAX_IDS] if ids[1:] else None,
        }
        context = [FieldChange(name, value, value) for name, value in facts.items() if value]
        made.append(
            Change(
                caller.name, action, "run", f"{len(ids):,} runs" if ids[1:] else ids[0], [*fields, *context]
            )
        )
    return made
