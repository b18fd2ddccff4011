"""The query that picks runs, wherever a route takes one."""

from typing import Annotated

from fastapi import Depends, Query

from nexus.runs.stages import Stage
from nexus.store.runs import RunFilter

Cursor = Annotated[str | None, Query(pattern="^[0-9]{1,18}$", description="A page's `nextCursor`.")]


async def _filter(
    algorithm: str | None = None,
    stage: Annotated[list[Stage] | None, Query(description="May be repeated.")] = None,
    tag: str | None = None,
    parent: str | None = None,
    sweep: str | None = None,
    queue: str | None = None,
    latest: Annotated[bool, Query(description="Leave out runs that have been retried.")] = False,
    held: Annotated[bool, Query(description="Only runs that are held since a restore.")] = False,
) -> RunFilter:
    return RunFilter(algorithm, None, tag, parent, sweep, queue, tuple(stage or ()), latest, held)


Matching = Annotated[RunFilter, Depends(_filter)]
