"""The status of a template or a workgroup.

`Ready` says that one of its shards has all that a run names. `Synced` says that all of them have current
copies.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from nexus.sync.rules.destinations import belongs_on
from nexus.sync.rules.digests import Document, Holding
from nexus.sync.rules.statuses import PENDING, Lack, State, Supply, first_lack
from nexus.templates.models import TEMPLATE_KIND
from nexus.templates.needs import CONFIG_MAP, SECRET, Needs, kind_and_name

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


class ShardStock(Struct, frozen=True):
    name: str
    problem: str | None  # Why it cannot be reached.
    supplies: Mapping[str, Supply] | None  # None if nothing is copied to it.
    is_local: bool
    refusal: str | None = None  # Why it creates no Jobs.


class Subject(Struct, frozen=True):
    holding: Holding
    needs: Needs
    shards: tuple[str, ...]  # Where it may run. Empty means anywhere.
    fault: str | None  # Why no run of it is accepted.


class _Complaint(Struct, frozen=True):
    reason: str
    message: str


def status_of(subject: Subject, stocks: Sequence[ShardStock], originals: Mapping[str, Holding]) -> Document:
    """Without the times of its conditions."""
    kind, name = kind_and_name(subject.holding.item)
    title = f'{"Algorithm" if kind == TEMPLATE_KIND else "Workgroup"} "{name}"'
    items = {**subject.needs, subject.holding.item: True}
    stocks = [stock for stock in stocks if belongs_on(stock.name, subject.holding, originals)]
    supplied = {
        stock.name: {
            item: _up_to_date(stock.supplies.get(item, PENDING), originals.get(item)) for item in items
        }
        for stock in stocks
        if stock.supplies is not None
    }
    unsynced = {
        stock.name: complaint
        for stock in stocks
        if not stock.is_local and (complaint := _why_unsynced(stock, items, supplied.get(stock.name)))
    }
    status: Document = {
        "conditions": [
            _condition(
                "Ready", "AlgorithmReady", f"{title} ready", _why_not_ready(subject, stocks, supplied)
            ),
            _condition("Synced", "Synced", f"{title} is current on its shards", list(unsynced.values())),
        ]
    }
    if kind == TEMPLATE_KIND:
        reached = [
            None if stock.problem else supplied.get(stock.name) for stock in stocks if not stock.is_local
        ]
        everywhere = [
            kind_and_name(item)
            for item in subject.needs
            if reached and all(each and each[item].state is State.CURRENT for each in reached)
        ]
        status["syncedSecrets"] = [name for kind, name in everywhere if kind == SECRET]
        status["syncedConfigurations"] = [name for kind, name in everywhere if kind == CONFIG_MAP]
        status["syncedToClusters"] = sorted(supplied.keys() - unsynced.keys())
    return status


def _up_to_date(supply: Supply, original: Holding | None) -> Supply:
    """The shard's worker may not have seen the original's last change yet."""
    is_behind = supply.version != (original.version if original else None)
    return PENDING if is_behind and supply.state in (State.CURRENT, State.OWN, State.ABSENT) else supply


def _why_not_ready(
    subject: Subject, stocks: Sequence[ShardStock], supplied: Mapping[str, Mapping[str, Supply]]
) -> list[_Complaint]:
    if subject.fault:
        return [_Complaint("Invalid", subject.fault)]
    if not stocks:
        return [_Complaint("NoShard", f"There is no shard {' or '.join(subject.shards) or 'at all'}")]
    complaints = []
    for stock in stocks:
        lack = first_lack(subject.needs, supplied[stock.name]) if stock.name in supplied else None
        complaint = _complaint(stock, lack)
        if stock.refusal and not complaint:
            complaint = _Complaint("ShardRefusing", f"Shard {stock.name} refuses Jobs ({stock.refusal})")
        if not complaint:
            return []
        complaints.append(complaint)
    return complaints


def _why_unsynced(
    stock: ShardStock, items: Needs, supplies: Mapping[str, Supply] | None
) -> _Complaint | None:
    if supplies is None:
        fix = "its worker needs the templates' --kubeconfig, without --no-sync"
        return _Complaint(_REASONS[State.FAILING], f"Nothing is copied to shard {stock.name}: {fix}")
    doubts = (Lack(item, supply) for item, supply in supplies.items() if supply.state is State.UNVERIFIED)
    return _complaint(stock, first_lack(items, supplies) or next(doubts, None))


def _complaint(stock: ShardStock, lack: Lack | None) -> _Complaint | None:
    if stock.problem:
        return _Complaint("ShardUnreachable", f"Shard {stock.name} is unreachable ({stock.problem})")
    return _Complaint(_REASONS[lack.supply.state], f"Shard {stock.name} lacks {lack}") if lack else None


def _condition(kind: str, reason: str, message: str, complaints: Sequence[_Complaint]) -> Document:
    if complaints:
        # An unreachable shard is already reported elsewhere, so any other fault gives the reason.
        reason = min(complaints, key=lambda each: each.reason == "ShardUnreachable").reason
        message = ". ".join(each.message.rstrip(".") for each in complaints)
    return {"type": kind, "status": str(not complaints), "reason": reason, "message": message[:MAX_MESSAGE]}
