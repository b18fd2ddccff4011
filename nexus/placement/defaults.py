"""The policy that holds when none is configured."""

from nexus.placement import filters, scorers
from nexus.placement.plugins import Enabled, Policy

# These filters come before any other, and no configuration can take them away.
REQUIRED_FILTERS = tuple(
    Enabled(type(each).__name__, each) for each in (*filters.OF_SHARDS, *filters.OF_NODES)
)

DEFAULT_POLICY = Policy(
    REQUIRED_FILTERS,
    (
        Enabled("FewestTaints", scorers.FewestTaints(), 3),
        Enabled("PreferredAffinity", scorers.PreferredAffinity(), 2),
        Enabled("LeastAllocated", scorers.LeastAllocated()),
        Enabled("Balanced", scorers.Balanced()),
        Enabled("NearParent", scorers.NearParent()),
    ),
)

_STANDARD_SCORERS = (
    *(scorers.LeastAllocated, scorers.MostAllocated, scorers.Balanced, scorers.FewestTaints),
    *(scorers.PreferredAffinity, scorers.NearParent, scorers.ShardPreference),
)


def is_standard(policy: Policy) -> bool:
    """Whether the policy has just the required filters, and only scorers that a node table can evaluate."""
    return policy.filters == REQUIRED_FILTERS and all(
        type(each.plugin) in _STANDARD_SCORERS for each in policy.scorers
    )
