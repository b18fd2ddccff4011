"""Finding a run its shard: the shards' own limits, the reservations, and then the placement engine."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from nexus.admission.capacity import ShardLoad
from nexus.admission.lanes import Lane
from nexus.placement import Demand, Node
from nexus.placement.amounts import Amounts
from nexus.placement.engine import Engine
from nexus.placement.filters import NOT_IN_WORKGROUP, ShardState, WorkgroupMembership
from nexus.placement.score_cache import ShardScore
from nexus.runs.records import PlacementConstraints
from nexus.templates.tiers import EXCLUSIVE_CPUS

MAX_ALLOWED_NODES = 32  # Each is a term of the Job's affinity.
# An explanation is stored with every attempt, so its size must not grow with the fleet.
MAX_EXPLAINED_SHARDS = 5
MAX_OTHER_REASONS = 5


class Explanation(Struct, frozen=True, array_like=True):
    """Why a run got its shard. It is stored with the attempt, so a field may be added only at the end."""

    filters: tuple[str, ...]
    scorers: tuple[tuple[str, int], ...]  # With their weights.
    shard_scores: Sequence[ShardScore]  # Of the chosen shard and the runners-up.
    other_shards: tuple[tuple[str, int], ...] = ()  # Why the rest were not chosen, with how many for each.


class Assignment(Struct, frozen=True):
    run_seq: int
    shard: str
    shape: str
    queue: str
    requests: Amounts
    node: str | None  # The node that we expect. The cluster's own scheduler chooses.
    explanation: Explanation
    constraints: PlacementConstraints = PlacementConstraints()
    configuration_id: str = ""  # The configuration on which the decision was based.
    namespace: str | None = None


class Offer(Struct, frozen=True):
    load: ShardLoad
    shard_score: ShardScore
    shard_scores: Sequence[ShardScore]  # Of all the shards that were considered.


class _Reservation(Struct, frozen=True):
    run_seq: int
    nodes: frozenset[str]  # The nodes on which the run would fit if our other runs ended.
    scarce: frozenset[str]  # The resources that it lacks on the node that is nearest to fitting it.


class Assigner:
    """Chooses shards for the runs of one round, and counts each assignment in `loads` and in the engine."""

    def __init__(self, loads: Sequence[ShardLoad], engine: Engine, *, explains_all: bool = False) -> None:
        self._max_explained = len(loads) if explains_all else MAX_EXPLAINED_SHARDS
        self._loads = loads
        self._engine = engine
        self._reservations: dict[str, _Reservation] = {}
        policy = engine.policy
        self._filters = tuple(each.name for each in policy.filters)
        self._scorers = tuple((each.name, each.weight) for each in policy.scorers)

    @property
    def reserved(self) -> dict[str, int]:
        """For each reserved shard, the `seq` of the run that it is reserved for."""
        return {shard: reservation.run_seq for shard, reservation in self._reservations.items()}

    def has_room(self, lane: Lane) -> bool:
        return any(load.is_usable_by(lane) and load.room_for(lane) for load in self._loads)

    def has_home(self, lane: Lane, demand: Demand) -> bool:
        """Whether some shard could take the run if our other runs ended."""
        return any(load.is_usable_by(lane) and self._homes(demand, load) for load in self._loads)

    def could_hold(self, shard: str, demand: Demand) -> bool:
        return any(self._engine.fits_once_vacated(each, shard) for each in demand.forms)

    def candidates(self, lane: Lane, demand: Demand) -> list[ShardLoad]:
        """The shards that the run may use.

        A shard that fails to create Jobs is left out only if another could hold the run, because the
        failure may be the fault of a single run.
        """
        usable = [load for load in self._loads if load.is_usable_by(lane)]
        working = [load for load in usable if not load.create_error]
        if len(working) < len(usable) and any(self._homes(demand, load) for load in working):
            return working
        return usable

    def offer(
        self, lane: Lane, demand: Demand, *, may_crowd: bool = True, besides: str | None = None
    ) -> Offer | None:
        """The best shard that has room for the run, or None.

        A shard on which a known node fits ranks above one that may add a node. The score decides next, and
        then the room under the shard's limit. Without `may_crowd`, a shard with no known fit is left out
        if runs of this shape already take half of its limit.
        """
        roomy = {
            load.terms.name: (load, room)
            for load in self.candidates(lane, demand)
            if (room := load.room_for(lane))
            and load.terms.name != besides
            and not self._is_kept_from(load, lane, demand)
        }
        shard_scores = self._engine.score_shards(demand, roomy)
        fits = [
            each
            for each in shard_scores
            if each.best and (may_crowd or each.is_sure or not roomy[each.shard][0].is_crowded_by(lane))
        ]
        best = max(fits, key=lambda each: (each.is_sure, each.total, roomy[each.shard][1]), default=None)
        return Offer(roomy[best.shard][0], best, shard_scores) if best else None

    def accept(
        self, offer: Offer, lane: Lane, run_seq: int, demand: Demand, configuration_id: str
    ) -> Assignment:
        shard, node = offer.shard_score.shard, offer.shard_score.best
        assert node
        explanation = self._explain(offer, lane, demand)
        is_real = offer.shard_score.is_sure and not offer.load.terms.is_local
        is_pinned = is_real and EXCLUSIVE_CPUS in demand.requests
        constraints = PlacementConstraints(
            demand.has_fallen_back, self._fitting(demand, shard) if is_pinned else ()
        )
        offer.load.held[lane.shape] += 1
        self._engine.assume(demand, shard, node)
        return Assignment(
            run_seq,
            shard,
            lane.shape,
            lane.queue,
            demand.requests,
            node if is_real else None,
            explanation,
            constraints,
            configuration_id,
            None if offer.load.terms.is_local else demand.namespace,
        )

    def reserve(self, lane: Lane, run_seq: int, demand: Demand, kept_so_far: str | None) -> None:
        """Reserve a shard for a run that fits no node now, but would once our runs there have ended."""
        usable = [load for load in self._loads if load.is_usable_by(lane)]
        if any(load.terms.name in self._reservations and self._homes(demand, load) for load in usable):
            return  # The run is next in line for a shard that is already reserved.
        # Changing shards would throw away the room that has been saved up.
        same = [load for load in usable if load.terms.name == kept_so_far]
        options = self._options(demand, same) or self._options(demand, usable)
        if options:
            shard = min(options, key=lambda name: min(_shortfall(demand, node) for node in options[name]))
            nearest = min(options[shard], key=lambda node: _shortfall(demand, node))
            scarce = frozenset(name for name, asked in demand.requests.items() if asked > nearest.free(name))
            names = frozenset(node.name for node in options[shard])
            self._reservations[shard] = _Reservation(run_seq, names, scarce)

    def _explain(self, offer: Offer, lane: Lane, demand: Demand) -> Explanation:
        scored = {each.shard for each in offer.shard_scores}
        ranked = sorted(
            offer.shard_scores,
            key=lambda each: (each is not offer.shard_score, not each.best, not each.is_sure, -each.total),
        )
        ranked += [
            self._left_out(load, lane, demand) for load in self._loads if load.terms.name not in scored
        ]
        reasons = Counter(map(_why_not_chosen, ranked[self._max_explained :]))
        counts = reasons.most_common(MAX_OTHER_REASONS)
        if rest := reasons.total() - sum(shards for _, shards in counts):
            counts.append(("other reasons", rest))
        return Explanation(self._filters, self._scorers, ranked[: self._max_explained], tuple(counts))

    def _fitting(self, demand: Demand, shard: str) -> tuple[str, ...]:
        """The best nodes that fit. A pinned run is confined to them, as kube-scheduler ignores pinning."""
        passing = [each for each in self._engine.examine(demand, [shard])[shard] if not each.rejection]
        return tuple(each.name for each in sorted(passing, key=lambda each: -each.total)[:MAX_ALLOWED_NODES])

    def _left_out(self, load: ShardLoad, lane: Lane, demand: Demand) -> ShardScore:
        if not load.facts.serves(demand.shards):
            return ShardScore(
                load.terms.name, rejections=((WorkgroupMembership.__name__, NOT_IN_WORKGROUP, 0),)
            )
        if not load.serves(lane):
            state = "could not start an earlier attempt"
        elif load.create_error or not load.is_usable_by(lane):
            state = load.closure(lane.needs)
        elif not load.room_for(lane):
            state = f"is at its limit of {load.terms.limit}"
        elif load.terms.name in self._reservations:
            state = "is reserved for a run that has waited long"
        else:
            state = "is the one that the run left"
        return ShardScore(load.terms.name, rejections=((ShardState.__name__, f"the shard {state}", 0),))

    def _options(self, demand: Demand, loads: Sequence[ShardLoad]) -> dict[str, list[Node]]:
        """For each shard that is worth reserving, the nodes that could hold the run.

        A shard where a node has room already is left out, since there the run waits for something else.
        """
        homes = {load.terms.name: self._homes(demand, load) for load in loads}
        return {
            shard: real
            for shard, nodes in homes.items()
            if (real := [node for node in nodes if node.is_real])
            and all(_shortfall(demand, node) for node in real)
        }

    def _homes(self, demand: Demand, load: ShardLoad) -> list[Node]:
        return self._engine.fits_once_vacated(demand, load.terms.name)

    def _is_kept_from(self, load: ShardLoad, lane: Lane, demand: Demand) -> bool:
        """Whether the shard's reservation for another run keeps this one out.

        It does not if this run cannot delay the other, or if a parent on the shard may be waiting for it.
        """
        reservation = self._reservations.get(load.terms.name)
        return (
            reservation is not None
            and not any(depth < lane.depth for depth in load.lenders)
            and any(demand.requests.get(name) for name in reservation.scarce)
            and any(node.name in reservation.nodes for node in self._homes(demand, load))
        )


def _why_not_chosen(shard_score: ShardScore) -> str:
    """If no node of the shard fits, this is the reason for which most of them were rejected."""
    return "the run would have fitted" if shard_score.best else shard_score.rejections[0][1]


def _shortfall(demand: Demand, node: Node) -> float:
    """The largest part of any request that the node does not have free."""
    return max(0, *(1 - node.free(name) / asked for name, asked in demand.requests.items() if asked))
