"""The snapshot that every decision and every explanation starts from."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from nexus.admission.capacity import ShardLoad
from nexus.admission.queues import QueueLoad
from nexus.placement.amounts import Amounts, total
from nexus.placement.engine import Engine


class Reservations(Struct, frozen=True):
    """What is being saved up for runs that have been passed for too long, with the `seq` of each."""

    shards: dict[str, int] = {}
    quotas: dict[str, int] = {}  # By "QUEUE RESOURCE".

    def save(self, queue: QueueLoad, resources: Iterable[str], run_seq: int) -> None:
        for name in resources:
            self.quotas.setdefault(f"{queue.name} {name}", run_seq)

    def from_run(
        self, queue: QueueLoad, requests: Amounts, depth: int, run_seq: int | None = None
    ) -> str | None:
        """A resource of the quota that is kept from it. None is from a child that may be awaited."""
        for name in queue.limits if self.quotas and not queue.lends_to(depth) else ():
            if requests.get(name) and self.quotas.get(f"{queue.name} {name}", run_seq) != run_seq:
                return name
        return None


@dataclass
class FleetSnapshot:
    now: float
    shards: list[ShardLoad]
    queues: dict[str, QueueLoad]
    engine: Engine  # It has been shown each shard's nodes.
    capacity: Amounts  # Of the whole fleet, as far as it is known.
    reservations: Reservations = field(default_factory=Reservations)


def capacity_of(shards: Iterable[Amounts], queues: Iterable[QueueLoad]) -> Amounts:
    """Each shard has its nodes' allocatable or, if we cannot see them, only how many runs it takes."""
    used = total(queue.used for queue in queues)
    return {name: max(amount, used[name]) for name, amount in total(shards).items() if amount}
