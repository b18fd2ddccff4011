"""Release: let held runs into their queues, and pass on what a finished run has taught about memory."""

from nexus.dispatcher.memory import Recommender
from nexus.runtime.context import AT_ONCE, Context, Controller, Pause
from nexus.store.transitions import gates

BATCH = 500
# A run that is stored meanwhile may be due sooner, and its nudge may be lost.
MAX_PAUSE_SECONDS = 2


class GateController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._recommender = Recommender(context)

    def step(self) -> Pause:
        context = self._context
        if not context.database.read(gates.may_have_work):
            return None
        has_resized = self._recommender.step()
        quarantine, now = context.quarantine, context.database.clock()
        reviews = context.database.read(gates.next_reviews, BATCH + quarantine.size("release"))
        due = [run_id for run_id, due_at in reviews.items() if due_at <= now]
        is_due = bool(quarantine.handle("release", due, str, self._review))
        if free := context.database.read(gates.free_slots):
            context.write(gates.fill_slots, BATCH)
        if is_due or free or has_resized:
            context.notifier.notify(Controller.SCHEDULE)
        if is_due or has_resized or max(free.values(), default=0) > BATCH:
            return AT_ONCE
        later = [due_at - now for due_at in reviews.values() if due_at > now]
        return min(*later, MAX_PAUSE_SECONDS) if later else None

    def _review(self, run_ids: list[str]) -> None:
        self._context.announce(self._context.write(gates.review, run_ids))
