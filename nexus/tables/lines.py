"""What the readers of CSV files and of workbooks share."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

Line = tuple[int, list[str]]
Note = Callable[[str], None]  # A note tells the user of a guess.

MAX_FAULTS_SHOWN = 10


class Hints(NamedTuple):
    """What the user has said of the file."""

    separator: str | None = None
    header_line: int | None = None
    decimal_mark: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    date_order: str | None = None


class BadLine(Exception):
    def __init__(self, number: int, reason: str) -> None:
        super().__init__(f"line {number}: {reason}")


class BadCells(Exception):
    """Some cells are invalid. The error has the first few of `count` faults, each with its place."""

    def __init__(self, faults: Sequence[str], count: int) -> None:
        self.faults, self.count = faults[:MAX_FAULTS_SHOWN], count


@runtime_checkable
class Sheet(Protocol):
    def lines(self) -> Iterator[Line]:
        """Yield the rows that are not empty, all equally wide."""

    def place(self, line: int, column: int) -> str:
        """Return a cell's address, for a message."""
