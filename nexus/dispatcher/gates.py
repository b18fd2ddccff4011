"""Let gated runs into their queues, and give waiting runs the memory that a finished run has needed."""

import time

from nexus.dispatcher.memory import Recommender
from nexus.runtime.context import AT_ONCE, Context, Pause
from nexus.store.queries import sweeps
from nexus.store.queries.relations import dependencies
from nexus.store.queries.work import gates
from nexus.store.transitions import gate
from nexus.store.transitions.dependencies import note_end_of_sweep

BATCH = 500
# A run that is stored meanwhile may be due sooner, and its notification may be lost.
MAX_PAUSE_SECONDS = 2
# A sweep's rows do not know that a run comes after them, which keeps them cheap. So such a sweep is polled.
SWEEP_SECONDS = 0.25
MAX_SHARE_OF_TIME = 0.05


class GateController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._recommender = Recommender(context)
        # For each awaited sweep, this has the `seq` before which all of its runs have ended.
        self._unfinished: dict[str, int] = {}

    def step(self) -> Pause:
        context = self._context
        if not context.database.read(gates.may_have_work):
            return None
        has_resized = self._recommender.step()
        sweep_pauses = self._watch_sweeps()
        quarantine, now = context.quarantine, context.database.clock()
        reviews = context.database.read(gates.next_reviews, BATCH + quarantine.size("release"))
        due = [run_id for run_id, due_at in reviews.items() if due_at <= now]
        is_due = bool(quarantine.handle("release", due, str, self._review))
        if free := context.database.read(gates.free_slots):
            context.write(gate.fill_slots, BATCH)
        if is_due or has_resized or max(free.values(), default=0) > BATCH:
            return AT_ONCE
        later = [due_at - now for due_at in reviews.values() if due_at > now] + sweep_pauses
        return min(*later, MAX_PAUSE_SECONDS) if later else None

    def _watch_sweeps(self) -> list[float]:
        """Return the pause until the next look, if any sweep is awaited."""
        context, began_at = self._context, time.monotonic()
        awaited = context.database.read(dependencies.awaited_sweeps)
        self._unfinished = {sweep_id: self._unfinished.get(sweep_id, 0) for sweep_id in awaited}
        context.quarantine.handle("sweeps", awaited, str, self._look_at)
        return [max(SWEEP_SECONDS, (time.monotonic() - began_at) / MAX_SHARE_OF_TIME)] if awaited else []

    def _look_at(self, sweep_ids: list[str]) -> None:
        for sweep_id in sweep_ids:
            if seq := self._context.database.read(
                sweeps.first_unfinished, sweep_id, self._unfinished[sweep_id]
            ):
                self._unfinished[sweep_id] = seq
            else:
                self._context.write(note_end_of_sweep, sweep_id)

    def _review(self, run_ids: list[str]) -> None:
        self._context.write(gate.review, run_ids)
