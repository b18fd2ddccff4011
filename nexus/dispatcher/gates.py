"""Let gated runs into their queues, and give waiting runs the memory that a finished run has needed."""

from nexus.dispatcher.memory import Recommender
from nexus.runtime.context import AT_ONCE, Context, Pause
from nexus.store.queries.work import gates
from nexus.store.transitions import gate

BATCH = 500
# A run that is stored meanwhile may be due sooner, and its notification may be lost.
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
            context.write(gate.fill_slots, BATCH)
        if is_due or has_resized or max(free.values(), default=0) > BATCH:
            return AT_ONCE
        later = [due_at - now for due_at in reviews.values() if due_at > now]
        return min(*later, MAX_PAUSE_SECONDS) if later else None

    def _review(self, run_ids: list[str]) -> None:
        self._context.write(gate.review, run_ids)
