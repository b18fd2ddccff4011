"""The sync status of one item on one shard, and the action that it calls for."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto

from msgspec import Struct

from nexus.sync.rules.digests import OWNER_LABEL, ObjectDigest
from nexus.templates.jobs.reserved import WHY_RESERVED
from nexus.templates.needs import NAMESPACE, Needs, kind_and_name


class State(StrEnum):
    """The state of an item on a shard. These names are stored."""

    CURRENT = "current"  # The shard has the original, or something equal to it.
    OWN = "own"  # There is no original, and the shard has an object of its own by that name.
    UNVERIFIED = "unverified"  # The shard had what it should, and now the original cannot be read.
    PENDING = "pending"  # The item is about to be copied.
    ABSENT = "absent"  # Neither cluster has the item.
    CLASH = "clash"  # A stranger's object has the item's name.
    FAILING = "failing"
    RESERVED = "reserved"  # The item is Nexus's own, in either cluster.


class Action(Enum):
    CREATE = auto()
    UPDATE = auto()
    DELETE = auto()


class SyncStatus(Struct, frozen=True):
    state: State
    version: str | None = None  # This is the original's version.
    problem: str | None = None
    since: float = 0  # The time is known once the status is stored.


PENDING = SyncStatus(State.PENDING)
RESERVED = SyncStatus(State.RESERVED, None, WHY_RESERVED)


class MissingDependency(Struct, frozen=True):
    """The item that keeps a run off a shard."""

    item: str
    sync_status: SyncStatus

    @property
    def is_hopeless(self) -> bool:
        """Return whether no copy is on its way, nor would be once a fault is mended."""
        state = self.sync_status.state
        return state is State.RESERVED or (state is State.ABSENT and not self.sync_status.problem)

    def __str__(self) -> str:
        kind, name = kind_and_name(self.item)
        why = {
            State.PENDING: "it has yet to be checked" if kind == NAMESPACE else "it is being copied",
            State.ABSENT: f'{kind.lower()} "{name}" not found there, nor beside the templates',
        }.get(self.sync_status.state)
        return f"{kind} {name} ({self.sync_status.problem or why})"


def changes_between(
    before: Mapping[str, SyncStatus], after: Mapping[str, SyncStatus]
) -> dict[str, SyncStatus | None]:
    """Return the statuses that differ. An item that has gone gets None."""
    return {
        item: after.get(item) for item in before.keys() | after.keys() if before.get(item) != after.get(item)
    }


def judge(original: ObjectDigest | None, found: ObjectDigest | None, alias: str) -> SyncStatus | Action:
    """Return the status of a wanted item, or the action that it needs.

    `found` is what the shard has by that name.
    """
    version = original.version if original else None
    if original and found and original.uid == found.uid:  # The shard is the cluster of the originals.
        return SyncStatus(State.CURRENT, version)
    if original and original.is_bound_to_its_cluster:
        problem = "it is good in one cluster only, and is not copied"
        return SyncStatus(State.OWN, version) if found else SyncStatus(State.FAILING, version, problem)
    if found is None:
        return Action.CREATE if original else SyncStatus(State.ABSENT)
    is_ours = found.owner == alias
    if original is None:
        return Action.DELETE if is_ours else SyncStatus(State.OWN)
    if found.digest == original.digest and not (is_ours and found.has_owner_references):
        return SyncStatus(State.CURRENT, version)
    if is_ours:
        return Action.UPDATE
    return SyncStatus(
        State.CLASH,
        version,
        "the shard has a different one that is not our copy: delete it there, "
        f"or label it {OWNER_LABEL}={alias} to have it overwritten",
    )


def judge_without_original(last: SyncStatus | Action | None, is_our_copy: bool, problem: str) -> SyncStatus:
    """Return an item's status while its original cannot be read.

    `last` is the judgement from how the original was last seen, if it ever was. An outage must not let a run
    start that was being held back.
    """
    match last:
        case SyncStatus(State.CURRENT | State.OWN):
            return SyncStatus(State.UNVERIFIED, None, problem)
        case SyncStatus(State.ABSENT):
            return SyncStatus(State.ABSENT, None, problem)
        case SyncStatus():
            return last
    return SyncStatus(State.UNVERIFIED if last is None and is_our_copy else State.FAILING, None, problem)


def judge_unwanted(original: ObjectDigest | None, found: ObjectDigest | None, alias: str) -> Action | None:
    """Decide whether to delete an unwanted object.

    An original is spared even if it bears our label, as one that was restored from a shard does.
    """
    is_our_copy = found and found.owner == alias and not (original and original.uid == found.uid)
    return Action.DELETE if is_our_copy else None


def first_missing(needs: Needs, sync_statuses: Mapping[str, SyncStatus]) -> MissingDependency | None:
    """Return the first item that the shard lacks.

    An item that is reserved or exists nowhere comes first, since that one can end the run.
    """
    missing_dependencies = []
    for item, is_required in needs.items():
        sync_status = sync_statuses.get(item, PENDING)
        is_usable = sync_status.state in (State.CURRENT, State.OWN, State.UNVERIFIED)
        if not is_usable and (is_required or sync_status.state is not State.ABSENT):
            missing_dependencies.append(MissingDependency(item, sync_status))
    order = {State.RESERVED: 0, State.ABSENT: 1}
    return min(
        missing_dependencies,
        key=lambda missing_dependency: order.get(missing_dependency.sync_status.state, len(order)),
        default=None,
    )
