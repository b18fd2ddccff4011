"""What placement goes by: a run's demand, a shard, and its nodes."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec import Struct, structs

from nexus.placement.amounts import PODS, UNSTATED, Amounts, amounts_of, for_replicas, pod_requests
from nexus.placement.constraints import NodeAffinity, Toleration
from nexus.placement.constraints import Taint as Taint
from nexus.templates.configuration import Configuration
from nexus.templates.tiers import requests_in_effect


class Demand(Struct, frozen=True):
    """What a run asks of a node. Runs with equal demands are placed alike, so it names no run."""

    requests: Amounts = msgspec.field(default_factory=lambda: {PODS: 1})
    node_name: str = ""
    node_selector: Mapping[str, str] = {}
    affinity: NodeAffinity = NodeAffinity()
    tolerations: tuple[Toleration, ...] = ()
    shards: tuple[str, ...] = ()  # The shards of the run's workgroup. Empty means any.
    parent_shard: str | None = None
    algorithm: str = ""
    queue: str = ""
    annotations: Mapping[str, str] = {}
    fallback: Amounts = {}  # What it requests in place of `requests`, if its tier has no room.
    namespace: str | None = None  # Its queue's own, if that has one.
    replicas: int | None = None  # Set for a gang, each of whose members has `requests`.
    is_preemptible: bool = False

    @classmethod
    def of_pod(cls, spec: Mapping[str, Any]) -> Self:
        return cls(
            pod_requests(spec),
            spec.get("nodeName") or "",
            msgspec.convert(spec.get("nodeSelector") or {}, dict[str, str]),
            msgspec.convert((spec.get("affinity") or {}).get("nodeAffinity") or {}, NodeAffinity),
            msgspec.convert(spec.get("tolerations") or (), tuple[Toleration, ...]),
        )

    @classmethod
    def of_run(cls, configuration: Configuration, queue: str, parent_shard: str | None = None) -> Self:
        try:
            constrained = cls.of_pod(configuration.pod_template.get("spec", {}))
        except msgspec.ValidationError:
            # A malformed constraint must not stop the dispatcher. The cluster refuses the Job and says why.
            constrained = cls()
        return structs.replace(
            constrained,
            requests=requests_of(configuration),
            shards=configuration.shards,
            parent_shard=parent_shard,
            algorithm=configuration.algorithm,
            queue=queue,
            namespace=configuration.namespace,
            replicas=configuration.spec.dispatch.replicas,
            is_preemptible=configuration.spec.dispatch.preemptible,
            annotations=configuration.spec.runtime_environment.annotations,
            fallback=requests_of(configuration, has_fallen_back=True)
            if configuration.spec.dispatch.fallback
            else {},
        )

    @property
    def pods(self) -> int:
        return self.replicas or 1

    @property
    def total(self) -> Amounts:
        """What the whole run counts for in its queue."""
        return for_replicas(self.requests, self.replicas)

    @property
    def forms(self) -> tuple[Self, ...]:
        """The demand itself and then, if it has one, its fallback to ordinary resources."""
        return (self, structs.replace(self, requests=self.fallback)) if self.fallback else (self,)

    @property
    def has_fallen_back(self) -> bool:
        return bool(self.fallback) and self.requests == self.fallback

    def tolerates(self, taint: Taint) -> bool:
        return any(each.tolerates(taint) for each in self.tolerations)

    @property
    def padding(self) -> Amounts:
        return {name: amount for name, amount in UNSTATED.items() if name not in self.requests}


class ShardFacts(Struct, frozen=True):
    name: str
    is_local: bool = False
    takes_every_run: bool = False
    problem: str | None = None  # Why it cannot be reached.
    is_cordoned: bool = False

    def serves(self, shards: tuple[str, ...]) -> bool:
        return self.takes_every_run or not shards or self.name in shards


class Node(Struct, frozen=True, omit_defaults=True):
    """A node and what its pods request. It is stored as JSON, so a field may be added but not renamed."""

    name: str
    allocatable: Amounts = {}
    requested: Amounts = {}  # The sum over all of its pods.
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    unschedulable: bool = False
    padding: Amounts = {}  # What scorers add to `requested` for containers that state no request.
    held_by_runs: Amounts = {}  # The part of `requested` that is this installation's.
    jobs: tuple[str, ...] = ()  # The names of those runs' Jobs.
    facts: Mapping[str, Any] = {}  # What fetchers have added.
    is_real: bool = True
    limits: Amounts = {}  # The sum of its pods' limits, for CPU and memory in each tier.
    threads_per_core: int = 1  # Above 1 only if it pins whole cores.
    pinning_problem: str | None = None  # Why the report on its CPUs cannot be used.

    def free(self, resource: str) -> int:
        return self.allocatable.get(resource, 0) - self.requested.get(resource, 0)

    def count_fitting(self, requests: Amounts) -> int:
        """How many more pods with these requests the node has the resources for."""
        return max(0, min(self.free(name) // asked for name, asked in requests.items() if asked))

    def with_run(self, demand: Demand) -> Self:
        return structs.replace(
            self,
            requested=_plus(self.requested, demand.requests),
            padding=_plus(self.padding, demand.padding),
            held_by_runs=_plus(self.held_by_runs, demand.requests),
        )

    def without_run(self, demand: Demand) -> Self:
        return structs.replace(
            self,
            requested=_minus(self.requested, demand.requests),
            padding=_minus(self.padding, demand.padding),
            held_by_runs=_minus(self.held_by_runs, demand.requests),
        )

    def without_runs(self) -> Self:
        return structs.replace(
            self, requested=_minus(self.requested, self.held_by_runs), held_by_runs={}, jobs=()
        )


# Stands for the nodes that we cannot see: those that we may not list, and those yet to be added.
ANY_NODE = Node("*", is_real=False)


def requests_of(configuration: Configuration, *, has_fallen_back: bool = False) -> Amounts:
    """Return what the run's whole pod requests, with the containers that a `podTemplate` adds."""
    own = requests_in_effect(configuration.spec, has_fallen_back=has_fallen_back)
    pod = configuration.pod_template.get("spec", {})
    if not (pod.get("containers") or pod.get("initContainers")):
        return amounts_of(own) | {PODS: 1}
    added = {
        field: list(map(_with_requests, pod.get(field, ()))) for field in ("containers", "initContainers")
    }
    added["containers"].append({"resources": {"requests": own}})
    return dict.fromkeys(own, 0) | pod_requests(added)


def _with_requests(container: Mapping[str, Any]) -> Mapping[str, Any]:
    """Kubernetes takes a limit without a request to be the request too."""
    stated = container.get("resources", {})
    return {**container, "resources": {"requests": stated.get("limits", {}) | stated.get("requests", {})}}


def _plus(amounts: Amounts, more: Amounts) -> Amounts:
    return {**amounts, **{name: amounts.get(name, 0) + amount for name, amount in more.items()}}


def _minus(amounts: Amounts, less: Amounts) -> Amounts:
    return _plus(amounts, {name: -amount for name, amount in less.items()})
