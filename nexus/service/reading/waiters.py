"""Wakes the callers who are waiting for a run to finish, and the runners that are waiting for a run."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from nexus.errors import Unavailable
from nexus.store.database import Database, Transaction
from nexus.store.queries import runs, waiting

# This often, one look at the database serves all callers together, in case a notification was lost.
RECHECK_SECONDS = 2


class Waiters:
    def __init__(self, database: Database) -> None:
        self.is_closed = False
        self._database = database
        self._events: dict[str, set[asyncio.Event]] = defaultdict(set)
        # For each pool, the runners that want a run, with the time since which each has been idle.
        self._takers: dict[str | None, dict[asyncio.Event, float]] = defaultdict(dict)
        self._recheck: asyncio.Task[None] | None = None

    @contextmanager
    def expecting(self, *run_ids: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set when any of the runs ends.

        Enter before reading the runs, so that an end just after the read is not missed.
        """
        finished = asyncio.Event()
        if self.is_closed:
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

    @contextmanager
    def taking_from(self, pool_id: str | None, event: asyncio.Event) -> Iterator[dict[asyncio.Event, float]]:
        """Have the event set when the pool has a run. The runner notes in the dictionary when it fell idle.

        Of a pool's runners only the one that worked last is woken, so that the others can reach their time
        to exit. It wakes the next if it leaves runs behind. A runner that wants no run gives no pool.
        """
        takers = self._takers[pool_id]
        takers[event] = math.inf
        try:
            yield takers
        finally:
            del takers[event]
            if not takers:
                del self._takers[pool_id]

    def wake(self, ids: Collection[str]) -> None:
        """Wake those who wait for these runs, runners or pools. Any thread may call this."""
        if self._recheck and (
            awaited := [each for each in ids if each in self._events or each in self._takers]
        ):
            self._recheck.get_loop().call_soon_threadsafe(self._wake, awaited)

    def close(self) -> None:
        """Wake every caller with its run as it stands, so that the server can stop."""
        self.is_closed = True
        self._wake(list(self._events))

    def _wake(self, ids: Collection[str]) -> None:
        for each in ids:
            for finished in self._events.get(each, ()):
                finished.set()
            if takers := self._takers.get(each):
                max(takers, key=lambda event: (not event.is_set(), takers[event])).set()

    async def _recheck_while_waited_for(self) -> None:
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            if not self._events:
                return
            with suppress(Unavailable):
                self._wake(
                    await asyncio.to_thread(self._database.read, _due, list(self._events), bool(self._takers))
                )


def _due(tx: Transaction, run_ids: list[str], with_pools: bool) -> list[str]:
    with_runs = (lane.pool for lane in (waiting.lanes(tx) if with_pools else ()))
    return [*runs.finished_among(tx, run_ids), *filter(None, with_runs)]
