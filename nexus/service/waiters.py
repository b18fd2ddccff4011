"""Wakes the callers who are waiting for a run to finish."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from nexus.errors import Unavailable
from nexus.store.database import Database
from nexus.store.queries import runs

# This often, one query checks for all callers together, in case a notification was lost.
RECHECK_SECONDS = 2


class Waiters:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._events: dict[str, set[asyncio.Event]] = defaultdict(set)
        self._recheck: asyncio.Task[None] | None = None
        self._closed = False

    @contextmanager
    def expecting(self, *run_ids: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set when any of the runs ends.

        Enter before reading the runs, so that an end just after the read is not missed.
        """
        finished = asyncio.Event()
        if self._closed:
            finished.set()
        if self._recheck is None or self._recheck.done():
            self._recheck = asyncio.create_task(self._recheck_while_waited_for())
        for run_id in run_ids:
            self._events[run_id].add(finished)
        try:
            yield finished
        finally:
            for run_id in run_ids:
                self._events[run_id].discard(finished)
                if not self._events[run_id]:
                    del self._events[run_id]

    def runs_finished(self, run_ids: Sequence[str]) -> None:
        """Wake the callers who wait for these runs. Any thread may call this."""
        if self._recheck and (awaited := [run_id for run_id in run_ids if run_id in self._events]):
            self._recheck.get_loop().call_soon_threadsafe(self._wake, awaited)

    def close(self) -> None:
        """Wake every caller with its run as it stands, so that the server can stop."""
        self._closed = True
        self._wake(list(self._events))

    def _wake(self, run_ids: Sequence[str]) -> None:
        for run_id in run_ids:
            for finished in self._events.get(run_id, ()):
                finished.set()

    async def _recheck_while_waited_for(self) -> None:
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            if not self._events:
                return
            with suppress(Unavailable):
                self._wake(
                    await asyncio.to_thread(self._database.read, runs.finished_among, list(self._events))
                )
