"""What is asked of a sweep's table, and the answers."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from nexus.access.rights import Caller
from nexus.runs.records import Sweep
from nexus.runs.stages import Stage, Status

Unread = Annotated[
    int, Meta(description="How many rows the server has yet to read. Ask again until it is 0.")
]


class Wanted(Struct, frozen=True):
    sweep: Sweep
    reader: Caller
    conditions: Sequence[str]
    statuses: Sequence[Status]


class TableColumn(Struct):
    name: str
    numeric: Annotated[bool, Meta(description="Whether any of its cells is a number.")]


class TableImage(Struct):
    name: str
    uri: str


class TableRow(Struct):
    row: int
    id: str
    stage: Stage
    status: Status
    cells: Annotated[
        dict[str, str], Meta(description="Each cell as text, so that a number keeps its digits.")
    ]
    large: Annotated[bool, Meta(description="Whether its parameters or result are too large to be cells.")]
    error: str | None
    images: list[TableImage]


class TablePage(Struct, rename="camel"):
    columns: list[TableColumn]
    more_columns: Annotated[bool, Meta(description="Whether columns beyond the first 200 are left out.")]
    items: list[TableRow]
    total: Annotated[int, Meta(description="How many rows match.")]
    unread: Unread


class PlotPoint(Struct):
    x: float | str
    y: float
    row: int
    id: str


class Plot(Struct):
    points: Annotated[
        list[PlotPoint], Meta(description="Up to about 2,000, with those of the least and greatest values.")
    ]
    total: Annotated[int, Meta(description="How many matching rows have both values.")]
    unread: Unread
