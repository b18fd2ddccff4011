"""What a shard's nodes offer in each tier, and what their pods ask of that."""

from collections.abc import Sequence

from msgspec import Struct

from nexus.placement.facts import Node
from nexus.templates.tiers import RESOURCES


class TierUse(Struct):
    """One resource of one tier, summed over nodes, in millicores or bytes."""

    tier: str
    resource: str  # `cpu` or `memory`, whatever the tier calls it.
    allocatable: int
    requests: int
    limits: int


def tier_uses(nodes: Sequence[Node]) -> list[TierUse]:
    """The totals for each tier that some node offers or has requests for."""
    return [
        TierUse(
            tier,
            resource,
            sum(node.allocatable.get(name, 0) for node in nodes),
            sum(node.requested.get(name, 0) for node in nodes),
            sum(node.limits.get(name, 0) for node in nodes),
        )
        for tier, names in RESOURCES.items()
        if any(
            name in node.allocatable or name in node.requested for node in nodes for name in names.values()
        )
        for resource, name in names.items()
    ]
