"""Counts the runs that match a filter, and those that a cancel would end."""

from collections import Counter
from typing import Annotated

from msgspec import Meta, Struct

from nexus.access.rights import Caller
from nexus.runs.filters import RunFilter
from nexus.runs.records import Run
from nexus.runs.stages import Status
from nexus.runtime.context import Context
from nexus.store.database import Transaction
from nexus.store.queries import runs, statuses
from nexus.store.queries.relations import dependencies, lineage

MAX_COUNTED = 2_000_000
MAX_AFFECTED = 10_000


class Counts(Struct, rename="camel"):
    total: int
    statuses: dict[Status, int]
    groups: Annotated[dict[str, dict[Status, int]], Meta(description="The same for each value of `by`.")]
    exact: Annotated[bool, Meta(description="False if counting stopped at 2,000,000 runs.")]


class Impact(Struct):
    """The other unfinished runs that a cancel would end, among those that the caller may read."""

    descendants: int
    dependents: Annotated[
        int, Meta(description="Runs that could then never start, since they come after those.")
    ]
    exact: Annotated[bool, Meta(description="False if counting stopped at 10,000 runs.")]


def count_runs(context: Context, reader: Caller, matching: RunFilter, by: str | None) -> Counts:
    found = context.database.read(statuses.count, matching, reader, [by] if by else [], MAX_COUNTED)
    total = sum(found.values(), Counter[Status]())
    groups = {key[0]: with_zeros(counts) for key, counts in found.items() if key and key[0]}
    return Counts(total.total(), with_zeros(total), groups, total.total() < MAX_COUNTED)


def with_zeros(counts: Counter[Status]) -> dict[Status, int]:
    return {status: counts[status] for status in Status}


def impact_of_cancel(context: Context, reader: Caller, run: Run) -> Impact:
    def read(tx: Transaction) -> Impact:
        descendants = lineage.unfinished_descendants(tx, [run.id], MAX_AFFECTED)
        ending, newest = {run.id, *descendants}, [run.id, *descendants]
        while newest and len(ending) <= MAX_AFFECTED:
            doomed = dependencies.doomed_by(tx, newest, MAX_AFFECTED) - ending
            newest = [*doomed, *lineage.unfinished_descendants(tx, list(doomed), MAX_AFFECTED) - ending]
            ending.update(newest)
        visible = runs.visible_among(tx, list(ending - {run.id}), reader).keys()
        return Impact(len(visible & descendants), len(visible - descendants), len(ending) <= MAX_AFFECTED)

    return context.database.read(read)
