"""How much more each shard can take."""

from collections import Counter

from msgspec import Struct, field

from nexus.admission.lanes import Lane


class ShardTerms(Struct, frozen=True):
    """A cluster's `limit` bounds Jobs that have yet to start; a local shard's bounds its processes."""

    name: str
    limit: int
    is_local: bool = False
    takes_every_run: bool = False


class ShardLoad(Struct):
    terms: ShardTerms
    problem: str | None = None  # Why it cannot be reached.
    held: Counter[str] = field(default_factory=Counter)  # Places under the limit, by resource shape.
    lent: int = 0  # Local slots whose holders are waiting on their children.

    def serves(self, lane: Lane) -> bool:
        return self.terms.takes_every_run or not lane.shards or self.terms.name in lane.shards

    def room_for(self, lane: Lane) -> int:
        if self.problem or not self.serves(lane):
            return 0
        # Only children may borrow. If other parents could, all would start before any child did.
        borrowable = self.lent if lane.depth else 0
        return max(0, self.terms.limit + borrowable - self.held.total())

    def is_crowded_by(self, lane: Lane) -> bool:
        """Pods of one shape may fit no node, and would then keep every other shape out of the cluster."""
        return not self.terms.is_local and self.held[lane.shape] * 2 >= self.terms.limit
