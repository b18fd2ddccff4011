"""Keeps one bad row from holding up the rest of its batch.

A row whose handling raises an unexpected error is set aside, and tried again later. It is never given up,
because the fault may be ours, and another release may handle the row well.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import structlog

from nexus.errors import Unavailable
from nexus.shards.protocol import ShardUnavailable
from nexus.store.queries.fleet.leases import LeaseLost

log = structlog.get_logger()
T = TypeVar("T")

RETRY_SECONDS = 30
# A row that has not failed again in this time has been mended, or is gone.
FORGET_SECONDS = 3 * RETRY_SECONDS
_OUTAGES = (Unavailable, ShardUnavailable, LeaseLost)


class Quarantine:
    """The rows that each of a process's loops has set aside. Used from any thread."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._failed_at: dict[tuple[str, str], float] = {}

    def holds(self, loop: str, key: str) -> bool:
        failed_at = self._failed_at.get((loop, key))
        return failed_at is not None and self._clock() < failed_at + RETRY_SECONDS

    def size(self, loop: str) -> int:
        """A query for the loop's next batch asks for this many more rows."""
        return self.sizes()[loop]

    def sizes(self) -> Counter[str]:
        with self._lock:
            cutoff = self._clock() - FORGET_SECONDS
            self._failed_at = {row: at for row, at in self._failed_at.items() if at > cutoff}
            return Counter(loop for loop, _ in self._failed_at)

    @contextmanager
    def guard(self, loop: str, key: str) -> Iterator[None]:
        """Set the row aside if the block raises. An outage concerns all rows, and is raised."""
        try:
            yield
        except _OUTAGES:
            raise
        except Exception:
            if not self.holds(loop, key):
                log.exception("row_set_aside", loop=loop, row=key)
                with self._lock:
                    self._failed_at[loop, key] = self._clock()

    def handle(
        self, loop: str, rows: Sequence[T], key_of: Callable[[T], str], action: Callable[[list[T]], object]
    ) -> list[T]:
        """Call `action` for the rows that are not set aside, and return those for which it succeeded.

        After an error it is called for each half, until the bad row stands alone.
        """
        due = [row for row in rows if not (self._failed_at and self.holds(loop, key_of(row)))]
        if len(due) == 1:
            with self.guard(loop, key_of(due[0])):
                action(due)
                return due
        elif due:
            try:
                action(due)
                return due
            except _OUTAGES:
                raise
            except Exception:
                halves = due[: len(due) // 2], due[len(due) // 2 :]
            return [row for half in halves for row in self.handle(loop, half, key_of, action)]
        return []
