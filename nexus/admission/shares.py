"""Whose turn it is: weighted dominant-resource fairness between queues.

A queue's share is the largest fraction that it holds of any one resource, over its weight, and the lowest
share goes first. That alone cannot split two slots 1:2:4, so each queue also has a *lead*: what it has had
lately above the others. With many slots the leads are next to nothing. With few, queues take turns by them.
"""

from collections.abc import Collection, Mapping

from nexus.admission.queues import QueueLoad
from nexus.placement.amounts import PODS, Amounts

# A lead only evens out rounding. A larger one would punish a queue for having used what others left idle.
MAX_DEFICIT_IN_RUNS = 2


def dominant_share(used: Amounts, capacity: Amounts) -> float:
    """A resource of which the fleet's amount is unknown does not count."""
    return max((amount / capacity[name] for name, amount in used.items() if capacity.get(name)), default=0)


class Deficits:
    """Kept from round to round. Losing it costs a queue a run or two of its share, once."""

    def __init__(self) -> None:
        self._leads: dict[str, float] = {}

    def standing(self, queue: QueueLoad, capacity: Amounts) -> float:
        return dominant_share(queue.used, capacity) / queue.weight + self._leads.get(queue.name, 0)

    def settle(
        self, queues: Mapping[str, QueueLoad], capacity: Amounts, started: int, rivals: Collection[str]
    ) -> None:
        """`rivals` are the queues that started a run, or that would have with more room."""
        if not started:
            return
        floor = min(self._leads.get(name, 0) for name in rivals)
        turnover = started / sum(queue.used[PODS] for queue in queues.values())
        leads = {}
        for name, queue in queues.items():
            leads[name] = max(0, self._leads.get(name, 0) - floor)
            if running := queue.used[PODS]:
                share = dominant_share(queue.used, capacity) / queue.weight
                leads[name] = min(leads[name] + share * turnover, MAX_DEFICIT_IN_RUNS * share / running)
        self._leads = leads
