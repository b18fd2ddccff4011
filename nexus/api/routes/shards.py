"""`/api/v1/shards`."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Literal

import structlog
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, field, structs

from nexus.access.rights import Role
from nexus.admission.capacity import Cordon
from nexus.api.auth.policy import caller_of, operates_fleet, reads_setup
from nexus.api.openapi import PROBLEMS, documented
from nexus.api.requests import CordonRequest
from nexus.api.responses import json_response
from nexus.api.services import services_of
from nexus.errors import Conflict, NotFound, suggest
from nexus.placement.amounts import quantities_of, quantity_of, total
from nexus.placement.tiers import TierUse, tier_uses
from nexus.runs.records import timestamp
from nexus.runs.stages import LIVE, NOT_STARTED, AttemptState
from nexus.runtime.context import Controller
from nexus.store.database import Transaction
from nexus.store.queries.fleet import bindings, nodes, usage
from nexus.store.queries.fleet import shards as shard_queries

log = structlog.get_logger()

router = APIRouter(tags=["shards"], responses=PROBLEMS)

SHARDS_PATH = "/api/v1/shards"
MAX_PROBLEMS = 5

State = Literal["ready", "unreachable", "refusing", "cordoned", "draining", "removing", "removed"]


class CordonSummary(Struct):
    draining: bool
    reason: str | None
    by: str | None
    at: str


class TierSummary(Struct):
    tier: str
    resource: str
    allocatable: Annotated[str, Meta(description="CPU is in cores, in every tier.")]
    requests: str
    limits: str


class ShardSummary(Struct, rename="camel"):
    name: str
    kind: Literal["kubernetes", "local"]
    state: State
    since: str | None
    problem: Annotated[str | None, Meta(description="Why it is `unreachable` or `refusing`.")]
    needs_rebind: Annotated[bool, Meta(description="Whether its kubeconfig leads to another cluster now.")]
    same_cluster_as: Annotated[list[str], Meta(description="Other shards that are this very cluster.")]
    removal_problem: Annotated[str | None, Meta(description="Why it is not yet `removed`.")]
    worker: Annotated[str | None, Meta(description="The process that holds its lease.")]
    starting: Annotated[int, Meta(description="Attempts whose container has yet to start.")]
    running: int
    limit: Annotated[int, Meta(description="Its `--max-pending`, or its `--local-slots`.")]
    cordon: CordonSummary | None
    nodes: Annotated[int | None, Meta(description="Null if they cannot be seen.")]
    list_error: Annotated[str | None, Meta(description="Why they cannot.")] = field(name="blindSpot")
    allocatable: dict[str, str]
    requested: Annotated[dict[str, str], Meta(description="By all pods, whoever made them.")]
    tiers: list[TierSummary]
    cpu_report_problems: Annotated[
        dict[str, int], Meta(description="With the number of nodes that have each.")
    ]


class Shards(Struct, rename="camel"):
    items: list[ShardSummary]
    placement_problems: Annotated[list[str], Meta(description="Why the `--placement` file is not in force.")]


@router.get(SHARDS_PATH, **documented(Shards))
@reads_setup
def list_shards(request: Request) -> Response:
    """Each shard's state, runs and capacity, and what is wrong with the placement file or its plugins.

    A `state` is `ready`, `unreachable`, `refusing`, `cordoned`, `draining`, `removing` or `removed`.
    For a caller with limits, `starting`, `running` and `requested` cover the runs that it may read, and
    `tiers` is empty.
    """
    context, caller = services_of(request).context, caller_of(request)
    summaries = context.database.read(_summaries)
    if caller.holds_everywhere(Role.VIEWER):
        return json_response(Shards(summaries, context.placement.problems))
    visible = context.database.read(usage.placed, caller)
    return json_response(Shards([_narrowed(summary, visible) for summary in summaries], []))


@router.post(
    SHARDS_PATH + "/{name}/cordon", **documented(ShardSummary, body=CordonRequest, body_required=False)
)
@operates_fleet
async def cordon_shard(request: Request, name: str) -> Response:
    """It gets no more runs. Those that it has stay."""
    return await _close(request, name, is_draining=False)


@router.post(
    SHARDS_PATH + "/{name}/drain", **documented(ShardSummary, body=CordonRequest, body_required=False)
)
@operates_fleet
async def drain_shard(request: Request, name: str) -> Response:
    """It gets no more runs, and those that have not started there leave it. The others run to their end."""
    return await _close(request, name, is_draining=True)


@router.post(SHARDS_PATH + "/{name}/uncordon", **documented(ShardSummary))
@operates_fleet
def uncordon_shard(request: Request, name: str) -> Response:
    """Ends a cordon, a drain or a removal."""
    return _set_cordon(request, name, None)


@router.post(SHARDS_PATH + "/{name}/remove", **documented(ShardSummary))
@operates_fleet
def remove_shard(request: Request, name: str) -> Response:
    """It gets no more runs, and our copies of Secrets and the like are deleted from it.

    409 while it has runs. Once its `state` is `removed`, its kubeconfig can go.
    """

    def remove(tx: Transaction, status: shard_queries.ShardStatus) -> None:
        if live := sum(status.attempts[state] for state in LIVE):
            raise Conflict(
                f"Shard {name} still has runs ({live:,}). Cancel them, or run `nexus drain {name} --wait`."
            )
        _cordon(tx, name, Cordon(is_draining=True, by=caller_of(request).title))
        shard_queries.begin_removal(tx, name, has_copies=status.synced_at is not None)

    return _change(request, name, "shard_removed", remove)


@router.post(SHARDS_PATH + "/{name}/rebind", **documented(ShardSummary))
@operates_fleet
def rebind_shard(request: Request, name: str) -> Response:
    """Accepts the other cluster to which its kubeconfig now leads. Runs whose Jobs are not there fail.

    409 unless it has `needsRebind`.
    """

    def rebind(tx: Transaction, _: shard_queries.ShardStatus) -> None:
        if not bindings.rebind(tx, name):
            raise Conflict(
                f"Shard {name} has not been seen to lead to another cluster, so it stays as it is."
            )

    return _change(request, name, "shard_rebound", rebind)


async def _close(request: Request, name: str, *, is_draining: bool) -> Response:
    body = await services_of(request).bodies.decode(request, CordonRequest, when_empty=b"{}")
    cordon = Cordon(is_draining, body.reason or None, caller_of(request).title)
    return await asyncio.to_thread(_set_cordon, request, name, cordon)


def _set_cordon(request: Request, name: str, cordon: Cordon | None) -> Response:
    event = "shard_cordoned" if cordon else "shard_uncordoned"
    return _change(request, name, event, lambda tx, _: _cordon(tx, name, cordon))


def _cordon(tx: Transaction, name: str, cordon: Cordon | None) -> None:
    earlier = shard_queries.cordoned(tx).get(name)
    if cordon and earlier and not cordon.reason:
        cordon = structs.replace(cordon, reason=earlier.reason)
    shard_queries.set_cordon(tx, name, cordon)


def _change(
    request: Request, name: str, event: str, change: Callable[[Transaction, shard_queries.ShardStatus], None]
) -> Response:
    def apply(tx: Transaction) -> ShardSummary:
        known = {status.terms.name: status for status in shard_queries.statuses(tx)}
        if name not in known:
            raise NotFound(f"There is no shard '{name[:64]}'.{suggest(name, known)}")
        change(tx, known[name])
        return _summaries(tx, name)[0]

    context = services_of(request).context
    summary = context.database.write(apply)
    log.info(event, shard=name, by=caller_of(request).title)
    context.notifier.notify(Controller.SCHEDULE)
    return json_response(summary)


def _summaries(tx: Transaction, only: str | None = None) -> list[ShardSummary]:
    cordons, aliases = shard_queries.cordoned(tx), bindings.aliases(tx)
    return [
        _summary(tx, status, cordons.get(name), aliases.get(name, []))
        for status in shard_queries.statuses(tx)
        if only in (name := status.terms.name, None)
    ]


def _summary(
    tx: Transaction, status: shard_queries.ShardStatus, cordon: Cordon | None, aliases: list[str]
) -> ShardSummary:
    node_cache = status.node_cache
    seen = nodes.changed_since(tx, status.terms.name, 0) if node_cache and node_cache.id else None
    since = cordon.at if cordon and not status.problem else status.since
    problems = Counter(node.pinning_problem for node in seen or () if node.pinning_problem)
    return ShardSummary(
        name=status.terms.name,
        kind="local" if status.terms.is_local else "kubernetes",
        state=_state(status, cordon),
        since=timestamp(since) if since else None,
        problem=status.problem or (status.refusal and f"it refuses Jobs: {status.refusal}"),
        needs_rebind=status.is_misdirected,
        same_cluster_as=aliases,
        removal_problem=cordon.removal_problem if cordon else None,
        worker=status.holder,
        starting=sum(status.attempts[state] for state in NOT_STARTED),
        running=status.attempts[AttemptState.STARTED] + status.attempts[AttemptState.STOPPING],
        limit=status.terms.limit,
        cordon=_cordon_summary(cordon) if cordon else None,
        nodes=None if seen is None else len(seen),
        list_error=node_cache.list_error if node_cache else None,
        allocatable=quantities_of(+total(node.allocatable for node in seen or ())),
        requested=quantities_of(+total(node.requested for node in seen or ())),
        tiers=list(map(_tier_summary, tier_uses(seen or ()))),
        cpu_report_problems=dict(problems.most_common(MAX_PROBLEMS)),
    )


def _narrowed(summary: ShardSummary, visible: list[usage.Placed]) -> ShardSummary:
    here = [each for each in visible if each.shard == summary.name]
    requested = total(each.requests for each in here)
    return structs.replace(
        summary,
        starting=sum(each.count for each in here if each.state in NOT_STARTED),
        running=sum(each.count for each in here if each.state not in NOT_STARTED),
        requested=quantities_of({name: requested[name] for name in summary.allocatable if requested[name]}),
        tiers=[],
    )


def _tier_summary(use: TierUse) -> TierSummary:
    amounts = (use.allocatable, use.requests, use.limits)
    return TierSummary(use.tier, use.resource, *(quantity_of(use.resource, each) for each in amounts))


def _cordon_summary(cordon: Cordon) -> CordonSummary:
    return CordonSummary(cordon.is_draining, cordon.reason, cordon.by, timestamp(cordon.at))


def _state(status: shard_queries.ShardStatus, cordon: Cordon | None) -> State:
    if cordon and cordon.is_removed:
        return "removing" if cordon.removal_problem else "removed"
    if status.problem:
        return "unreachable"
    if cordon is None:
        return "refusing" if status.refusal else "ready"
    return "draining" if cordon.is_draining else "cordoned"
