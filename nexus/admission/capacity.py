"""How much more each shard can take."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct, field

from nexus.admission.lanes import Lane
from nexus.syncing.supplies import Lack, State


class ShardTerms(Struct, frozen=True):
    """A cluster's `limit` bounds Jobs that have yet to start; a local shard's bounds its processes."""

    name: str
    limit: int
    is_local: bool = False
    takes_every_run: bool = False


class ShardLoad(Struct):
    terms: ShardTerms
    problem: str | None = None  # Why it cannot be reached.
    create_error: str | None = None  # Why a Job that it was given has not been created.
    held: Counter[str] = field(default_factory=Counter)  # Places under the limit, by resource shape.
    lenders: list[int] = []  # The depth of each local process that is waiting on its children.
    lingering: list[str] = []  # Finished runs whose local process still holds a slot.
    is_supplied: bool = False  # Whether Secrets and ConfigMaps are copied to it.
    lacks: dict[str, Lack] = {}  # By the id of a lane's needs.

    def serves(self, lane: Lane) -> bool:
        return self.terms.takes_every_run or not lane.shards or self.terms.name in lane.shards

    def room_for(self, lane: Lane) -> int:
        # Only a deeper run may borrow. If peers could, all of them would start before any child did.
        borrowable = sum(depth < lane.depth for depth in self.lenders)
        return max(0, self.terms.limit + borrowable - self.held.total())

    def is_crowded_by(self, lane: Lane) -> bool:
        """Pods of one shape may fit no node, and would then keep every other shape out of the cluster."""
        return not self.terms.is_local and self.held[lane.shape] * 2 >= self.terms.limit


def open_to(lane: Lane, loads: Sequence[ShardLoad]) -> list[ShardLoad]:
    """The shards that can take one of the lane's runs now.

    One that fails to create Jobs is avoided and not closed, since the fault may lie with a single run.
    """
    reachable = [
        load for load in loads if load.serves(lane) and not (load.problem or lane.needs in load.lacks)
    ]
    working = [load for load in reachable if not load.create_error]
    return [load for load in working or reachable if load.room_for(lane)]


def missing_everywhere(lane: Lane, loads: Sequence[ShardLoad]) -> dict[str, Lack]:
    """By shard. Empty unless each of the lane's shards is known to lack something that has no original."""
    lacks = {}
    for load in loads:
        if load.serves(lane):
            lack = load.lacks.get(lane.needs)
            if load.problem or lack is None or lack.supply.state is not State.ABSENT or lack.supply.problem:
                return {}
            lacks[load.terms.name] = lack
    return lacks
