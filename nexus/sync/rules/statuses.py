"""How one shard stands with one item, and what is to be done about it."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto

from msgspec import Struct

from nexus.sync.rules.digests import OWNER_LABEL, Holding
from nexus.templates.needs import Needs, kind_and_name
from nexus.templates.reserved import WHY_RESERVED


class State(StrEnum):
    """These names are stored."""

    CURRENT = "current"  # It has the original, or something equal to it.
    OWN = "own"  # There is no original, and it has an object of its own by that name.
    UNVERIFIED = "unverified"  # It had what it should, and now the original cannot be read.
    PENDING = "pending"  # It is about to be copied.
    ABSENT = "absent"  # Neither cluster has one.
    CLASH = "clash"  # A stranger's object has its name.
    FAILING = "failing"
    RESERVED = "reserved"  # It is Nexus's own, in either cluster.


class Chore(Enum):
    CREATE = auto()
    UPDATE = auto()
    DELETE = auto()


class Supply(Struct, frozen=True):
    state: State
    version: str | None = None  # Of the original.
    problem: str | None = None
    since: float = 0  # Known once it is stored.


PENDING = Supply(State.PENDING)
RESERVED = Supply(State.RESERVED, None, WHY_RESERVED)


class Lack(Struct, frozen=True):
    """The item that keeps a run off a shard."""

    item: str
    supply: Supply

    @property
    def is_hopeless(self) -> bool:
        """Whether no copy is on its way, nor would be once a fault is mended."""
        state = self.supply.state
        return state is State.RESERVED or (state is State.ABSENT and not self.supply.problem)

    def __str__(self) -> str:
        kind, name = kind_and_name(self.item)
        why = {
            State.PENDING: "it is being copied",
            State.ABSENT: f'{kind.lower()} "{name}" not found there, nor beside the templates',
        }.get(self.supply.state)
        return f"{kind} {name} ({self.supply.problem or why})"


def judge(original: Holding | None, found: Holding | None, alias: str) -> Supply | Chore:
    """For an item that is wanted. `found` is what the shard has by that name."""
    version = original.version if original else None
    if original and found and original.uid == found.uid:  # The shard is the cluster of the originals.
        return Supply(State.CURRENT, version)
    if original and original.is_bound_to_its_cluster:
        problem = "it is good in one cluster only, and is not copied"
        return Supply(State.OWN, version) if found else Supply(State.FAILING, version, problem)
    if found is None:
        return Chore.CREATE if original else Supply(State.ABSENT)
    is_ours = found.owner == alias
    if original is None:
        return Chore.DELETE if is_ours else Supply(State.OWN)
    if found.digest == original.digest and not (is_ours and found.has_owner_references):
        return Supply(State.CURRENT, version)
    if is_ours:
        return Chore.UPDATE
    return Supply(
        State.CLASH,
        version,
        "the shard has a different one that is not our copy: delete it there, "
        f"or label it {OWNER_LABEL}={alias} to have it overwritten",
    )


def judge_blind(last: Supply | Chore | None, is_our_copy: bool, problem: str) -> Supply:
    """While the original cannot be read. `last` goes by how it was last seen, if it ever was.

    An outage must not release a run that was being held back.
    """
    match last:
        case Supply(State.CURRENT | State.OWN):
            return Supply(State.UNVERIFIED, None, problem)
        case Supply(State.ABSENT):
            return Supply(State.ABSENT, None, problem)
        case Supply():
            return last
    return Supply(State.UNVERIFIED if last is None and is_our_copy else State.FAILING, None, problem)


def judge_unwanted(original: Holding | None, found: Holding | None, alias: str) -> Chore | None:
    """An original is spared even if it bears our label, as one that was restored from a shard does."""
    is_our_copy = found and found.owner == alias and not (original and original.uid == found.uid)
    return Chore.DELETE if is_our_copy else None


def first_lack(needs: Needs, supplies: Mapping[str, Supply]) -> Lack | None:
    """An item that is reserved or exists nowhere comes first, since that one can end the run."""
    lacks = []
    for item, is_required in needs.items():
        supply = supplies.get(item, PENDING)
        is_usable = supply.state in (State.CURRENT, State.OWN, State.UNVERIFIED)
        if not is_usable and (is_required or supply.state is not State.ABSENT):
            lacks.append(Lack(item, supply))
    order = {State.RESERVED: 0, State.ABSENT: 1}
    return min(lacks, key=lambda lack: order.get(lack.supply.state, len(order)), default=None)
