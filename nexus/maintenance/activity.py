"""Samples how deep each queue is and how many runs have ended, for the console's charts."""

import time

from nexus.runs.accounting.activity import KEPT_SECONDS, STEP_SECONDS
from nexus.runtime.context import AT_ONCE, Context, Pause
from nexus.store.database import Transaction
from nexus.store.queries.fleet import activity, counts
from nexus.store.queries.fleet.activity import Figures

CATCH_UP_SECONDS = 3600
COMMIT_SECONDS = 1  # A run's end is timed before its transaction commits.
MAX_SHARE_OF_TIME = 0.01  # Counting a very long backlog is slow, so such a backlog is counted less often.


class Sampler:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._next_step: int | None = None

    def step(self) -> Pause:
        database, began = self._context.database, time.monotonic()
        now = int(database.clock() - COMMIT_SECONDS) // STEP_SECONDS * STEP_SECONDS
        start = self._next_step or max(
            (database.read(activity.last_step) or 0) + STEP_SECONDS, now - KEPT_SECONDS
        )
        end = min(now, start + CATCH_UP_SECONDS)
        if start < end:
            figures = database.read(activity.endings_between, start, end)
            if end == now:
                database.read(_add_depths, figures, now - STEP_SECONDS)
            if figures:
                self._context.write(activity.record, figures)
            self._next_step = end
        return AT_ONCE if end < now else max(STEP_SECONDS, (time.monotonic() - began) / MAX_SHARE_OF_TIME)


def _add_depths(tx: Transaction, figures: Figures, step: int) -> None:
    for unplaced in counts.unplaced(tx):
        figures[step, unplaced.queue, unplaced.algorithm]["waiting"] += unplaced.count
    for placed in counts.under_quota(tx):
        figures[step, placed.queue, placed.algorithm]["running"] += placed.count
