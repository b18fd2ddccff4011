"""The next size of a run that was killed for using too much memory."""

from msgspec import Struct

from nexus.admission.queues import never_within_quota
from nexus.store.database import Transaction
from nexus.store.queries.fleet import queues
from nexus.store.queries.recommendations import MemoryRecommendation
from nexus.templates import memory
from nexus.templates.configuration import Configuration


class Growth(Struct, frozen=True):
    configuration: Configuration
    news: str  # For the run's history, after the words "Attempt N".
    recommendation: MemoryRecommendation | None


def more_memory(tx: Transaction, queue: str, configuration: Configuration) -> Growth | None:
    """Return None if the template or the queue's quota allows no more."""
    spec = configuration.spec
    if not (size := memory.next_size(spec)):
        return None
    grown = memory.resized(configuration, size)
    if never_within_quota(queue, queues.idle_loads(tx)[queue].limits, grown):
        return None
    before, after = memory.in_units(memory.limit_of(spec)), memory.in_units(size)
    recommendation = MemoryRecommendation(configuration.algorithm, spec.container.reference, size)
    return Growth(
        grown,
        f"ran out of memory at {before}. The next gets {after}.",
        recommendation if memory.takes_recommendations(grown) else None,
    )
