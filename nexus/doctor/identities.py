"""Checks whether each shard's kubeconfig leads to its own cluster, and to no other shard's."""

from collections.abc import Iterator, Mapping
from itertools import combinations

from nexus.doctor.findings import Finding, failure, warning
from nexus.kube.identity import Identity
from nexus.store.queries.fleet.bindings import Bound


def check_identities(seen: Mapping[str, Identity | None], bound: Mapping[str, Bound]) -> Iterator[Finding]:
    """Compare the bound clusters with `seen`, which is what our own kubeconfigs lead to.

    A cluster that did not answer is None.
    """
    reached = {name: identity for name, identity in seen.items() if identity}
    for name in sorted(seen):
        stored = bound.get(name, Bound())
        if stored.refused or (
            stored.identity and name in reached and not stored.identity.matches(reached[name])
        ):
            yield failure(
                f"shard {name}",
                "Its kubeconfig leads to another cluster than the one that it is bound to. "
                "While it has live runs, nothing is launched, deleted or copied there.",
                f"Correct the kubeconfig. If the cluster was replaced, run `nexus shards rebind {name}`.",
            )
    known = {name: each.identity for name, each in bound.items() if each.identity} | reached
    for first, second in combinations(sorted(known), 2):
        if known[first].shares_uid_with(known[second]):
            yield warning(
                "shards",
                f"{first} and {second} are the same cluster, so its room is counted twice.",
                f"Correct a kubeconfig, or run `nexus shards remove {second}` and take its kubeconfig out.",
            )
