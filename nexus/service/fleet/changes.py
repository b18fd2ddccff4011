"""Reads the record of changes, and describes what an operator does to other people's runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nexus.access.rights import Caller
from nexus.errors import InvalidRequest
from nexus.runs.accounting.changes import KINDS, Change, ChangeFilter, FieldChange
from nexus.runs.records import Run
from nexus.runtime.context import Context
from nexus.store.queries.fleet import changes

MAX_SINGLES = 100


def page_of_changes(
    context: Context, matching: ChangeFilter, limit: int, cursor: str | None
) -> tuple[list[Change], str | None]:
    if matching.kind not in (None, *KINDS):
        raise InvalidRequest(f"A change's kind is one of {', '.join(KINDS)}, not '{matching.kind!s:.64}'.")
    if matching.start is not None and matching.end is not None and matching.start >= matching.end:
        raise InvalidRequest("The period's start must come before its end.")
    found = context.database.read(changes.newest, matching, limit + 1, int(cursor) if cursor else None)
    return list(found.values())[:limit], str(list(found)[limit - 1]) if len(found) > limit else None


def of_others(caller: Caller, runs: Iterable[Run]) -> list[Run]:
    """Return the runs that the caller can change only as an operator."""
    return [] if caller.attempt else [run for run in runs if run.submitted_by != caller.name]


def changes_to_runs(
    caller: Caller, action: str, runs: Iterable[Run], fields: Sequence[FieldChange] = ()
) -> list[Change]:
    """Return a change for each run. Many runs share one for each submitter, algorithm and queue."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.algorithm, run.queue, run.submitted_by].append(run.id)
    made: list[Change] = []
    for values, ids in groups.items():
        facts = zip(("algorithm", "queue", "submitter"), values, strict=True)
        context = [FieldChange(name, value, value) for name, value in facts if value]
        names = ids if len(ids) <= MAX_SINGLES else [f"{len(ids):,} runs"]
        made += (Change(caller.name, action, "run", name, [*fields, *context]) for name in names)
    return made
