"""Follows the history of all runs as it grows.

One reader serves every follower in the process, from memory.
"""

import asyncio
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress

from nexus.errors import Unavailable
from nexus.runs.records import START, Cursor, Event
from nexus.store.database import Database
from nexus.store.queries import history

PAGE = 1000
REMEMBERED = 5000
READ_SECONDS = 0.2
LINGER_SECONDS = 20  # The reader lingers, so that a follower who reconnects at once finds it still at work.


class Feed:
    """The stream of all runs' events. It is used from one event loop."""

    def __init__(self, database: Database) -> None:
        self.is_closed = False
        self._database = database
        self._recent: list[Event] = []
        self._floor = self._head = START  # `_recent` has all the events after the floor and up to the head.
        self._grown = asyncio.Event()
        self._reader: asyncio.Task[None] | None = None
        self._wanted_until = 0.0

    async def head(self) -> Cursor:
        return await asyncio.to_thread(self._database.read, history.head)

    async def of_run(self, run_id: str) -> list[Event]:
        """Return a run's whole history, in the order of the cursors."""
        events = await asyncio.to_thread(self._database.read, history.of_run, run_id)
        return sorted(events, key=lambda event: event.cursor)

    async def checked(self, cursor: Cursor | None) -> Cursor | None:
        """Return the cursor, or None if it lies in the future, where it would hide new events."""
        if cursor is None:
            return None
        is_from_future = await asyncio.to_thread(self._database.read, history.is_from_future, cursor)
        return None if is_from_future else cursor

    async def after(
        self, cursor: Cursor, is_wanted: Callable[[Event], bool], seconds: float
    ) -> tuple[list[Event], Cursor]:
        """Return the next wanted events and the cursor to go on from. Wait up to `seconds` for one."""
        deadline = time.monotonic() + seconds
        self._wanted_until = max(self._wanted_until, deadline + LINGER_SECONDS)
        await self._start_reading()
        while True:
            grown, is_behind = self._grown, cursor < self._floor
            if is_behind:
                floor = self._floor
                events, cursor = await asyncio.to_thread(self._database.read, history.after, cursor, PAGE)
                cursor = cursor if len(events) == PAGE else max(cursor, floor)
            else:
                events = self._recent[bisect_right(self._recent, cursor, key=lambda event: event.cursor) :]
                cursor = max(cursor, self._head)
            wanted = list(filter(is_wanted, events))
            if wanted or self.is_closed or (time.monotonic() >= deadline and (seconds or not is_behind)):
                return wanted, cursor
            if not is_behind:
                with suppress(TimeoutError):
                    await asyncio.wait_for(grown.wait(), deadline - time.monotonic())

    def close(self) -> None:
        self.is_closed = True
        self._grown.set()

    async def _start_reading(self) -> None:
        if self._reader is None:
            head = await self.head()
            if self._reader is None:  # Another follower may have come meanwhile.
                self._recent, self._floor, self._head = [], head, head
                self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        try:
            while time.monotonic() < self._wanted_until and not self.is_closed:
                events: list[Event] = []
                with suppress(Unavailable):
                    events, self._head = await asyncio.to_thread(
                        self._database.read, history.after, self._head, PAGE
                    )
                if events:
                    self._remember(events)
                await asyncio.sleep(0 if len(events) == PAGE else READ_SECONDS)
        finally:
            self._reader = None

    def _remember(self, events: list[Event]) -> None:
        self._recent += events
        if (excess := len(self._recent) - REMEMBERED) > 0:
            self._floor = self._recent[excess - 1].cursor
            del self._recent[:excess]
        grown, self._grown = self._grown, asyncio.Event()
        grown.set()
