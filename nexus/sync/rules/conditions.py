"""The status of a template or a workgroup.

`Ready` says that one of its shards has all that a run of one queue needs. `Synced` says that all of them have
current copies.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from nexus.sync.rules.destinations import belongs_on
from nexus.sync.rules.digests import Document, ObjectDigest
from nexus.sync.rules.statuses import PENDING, MissingDependency, State, SyncStatus, first_missing
from nexus.templates.models import TEMPLATE_KIND
from nexus.templates.needs import CONFIG_MAP, NAMESPACE, SECRET, Needs, kind_and_name, split_namespace

MAX_MESSAGE = 4000

# The first three are the reasons of upstream's events.
_REASONS = {
    State.ABSENT: "ErrResourceMissing",
    State.CLASH: "ErrResourceExists",
    State.FAILING: "ErrResourceSyncError",
    State.UNVERIFIED: "ErrResourceSyncError",
    State.PENDING: "Syncing",
    State.RESERVED: "ErrResourceReserved",
}


class ShardCopies(Struct, frozen=True):
    name: str
    problem: str | None  # This says why the shard cannot be reached.
    sync_statuses: Mapping[str, SyncStatus] | None  # This is None if nothing is copied to the shard.
    is_local: bool
    refusal: str | None = None  # This says why the shard creates no Jobs.


class Subject(Struct, frozen=True):
    digest: ObjectDigest
    needs: Mapping[str, Sequence[Needs]]  # For each shard, this has the needs of each queue that may run it.
    shards: tuple[str, ...]  # Its runs may use these shards. Empty means any shard.
    fault: str | None  # This says why none of its runs is accepted.

    def all_needs(self, shard: str) -> Needs:
        return {item: is_required for each in self.needs.get(shard, ()) for item, is_required in each.items()}


class _Problem(Struct, frozen=True):
    reason: str
    message: str


def status_of(
    subject: Subject, shards: Sequence[ShardCopies], originals: Mapping[str, ObjectDigest]
) -> Document:
    """Return the status of a template or a workgroup, without the times of its conditions."""
    kind, name = kind_and_name(subject.digest.item)
    title = f'{"Algorithm" if kind == TEMPLATE_KIND else "Workgroup"} "{name}"'
    items = {shard.name: {**subject.all_needs(shard.name), subject.digest.item: True} for shard in shards}
    shards = [shard for shard in shards if belongs_on(shard.name, subject.digest, originals)]
    synced = {
        shard.name: {
            item: _up_to_date(shard.sync_statuses.get(item, PENDING), originals.get(split_namespace(item)[0]))
            for item in items[shard.name]
        }
        for shard in shards
        if shard.sync_statuses is not None
    }
    unsynced = {
        shard.name: problem
        for shard in shards
        if not shard.is_local and (problem := _why_unsynced(shard, items[shard.name], synced.get(shard.name)))
    }
    status: Document = {
        "conditions": [
            _condition("Ready", "AlgorithmReady", f"{title} ready", _why_not_ready(subject, shards, synced)),
            _condition("Synced", "Synced", f"{title} is current on its shards", list(unsynced.values())),
        ]
    }
    if kind == TEMPLATE_KIND:
        is_current: dict[str, bool] = {}
        for shard in shards:
            for item in () if shard.is_local else subject.all_needs(shard.name):
                copy = None if shard.problem else synced.get(shard.name, {}).get(item)
                original, _ = split_namespace(item)
                is_current[original] = is_current.get(original, True) and bool(
                    copy and copy.state is State.CURRENT
                )
        everywhere = [kind_and_name(item) for item in sorted(is_current) if is_current[item]]
        status["syncedSecrets"] = [name for kind, name in everywhere if kind == SECRET]
        status["syncedConfigurations"] = [name for kind, name in everywhere if kind == CONFIG_MAP]
        status["syncedToClusters"] = sorted(synced.keys() - unsynced.keys())
    return status


def _up_to_date(sync_status: SyncStatus, original: ObjectDigest | None) -> SyncStatus:
    """Treat a status as pending if the shard's worker has not seen the original's last change yet."""
    is_behind = sync_status.version != (original.version if original else None)
    return (
        PENDING
        if is_behind and sync_status.state in (State.CURRENT, State.OWN, State.ABSENT)
        else sync_status
    )


def _why_not_ready(
    subject: Subject, shards: Sequence[ShardCopies], synced: Mapping[str, Mapping[str, SyncStatus]]
) -> list[_Problem]:
    if subject.fault:
        return [_Problem("Invalid", subject.fault)]
    if not shards:
        return [_Problem("NoShard", f"There is no shard {' or '.join(subject.shards) or 'at all'}")]
    problems = []
    for shard in shards:
        by_queue = subject.needs.get(shard.name, ()) if shard.name in synced else ()
        missing = [first_missing(needs, synced[shard.name]) for needs in by_queue]
        problem = _problem_of(shard, missing[0] if missing and all(missing) else None)
        if shard.refusal and not problem:
            problem = _Problem("ShardRefusing", f"Shard {shard.name} refuses Jobs ({shard.refusal})")
        if not problem:
            return []
        problems.append(problem)
    return problems


def _why_unsynced(
    shard: ShardCopies, items: Needs, sync_statuses: Mapping[str, SyncStatus] | None
) -> _Problem | None:
    if sync_statuses is None:
        fix = "its worker needs the templates' --kubeconfig, without --no-sync"
        return _Problem(_REASONS[State.FAILING], f"Nothing is copied to shard {shard.name}: {fix}")
    doubts = (
        MissingDependency(item, sync_status)
        for item, sync_status in sync_statuses.items()
        if sync_status.state is State.UNVERIFIED
    )
    copies = {item: is_required for item, is_required in items.items() if kind_and_name(item)[0] != NAMESPACE}
    return _problem_of(shard, first_missing(copies, sync_statuses) or next(doubts, None))


def _problem_of(shard: ShardCopies, missing_dependency: MissingDependency | None) -> _Problem | None:
    if shard.problem:
        return _Problem("ShardUnreachable", f"Shard {shard.name} is unreachable ({shard.problem})")
    return (
        _Problem(
            _REASONS[missing_dependency.sync_status.state], f"Shard {shard.name} lacks {missing_dependency}"
        )
        if missing_dependency
        else None
    )


def _condition(kind: str, reason: str, message: str, problems: Sequence[_Problem]) -> Document:
    if problems:
        # An unreachable shard is already reported elsewhere, so any other fault gives the reason.
        reason = min(problems, key=lambda each: each.reason == "ShardUnreachable").reason
        message = ". ".join(each.message.rstrip(".") for each in problems)
    return {"type": kind, "status": str(not problems), "reason": reason, "message": message[:MAX_MESSAGE]}
