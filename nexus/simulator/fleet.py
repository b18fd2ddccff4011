"""The file that describes a fleet. `nexus export --fleet` writes one too."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from nexus.admission.capacity import ShardTerms
from nexus.placement import Node, Taint
from nexus.placement.amounts import PODS, amounts_of
from nexus.simulator.documents import read_documents
from nexus.templates.checks import queue_faults
from nexus.templates.fields import (
    Fault,
    Model,
    Name,
    NumberText,
    Quantity,
    Seconds,
    ShardName,
    faults_of,
    refusal,
)
from nexus.templates.models import QueueSpec
from nexus.templates.resources import is_resource

MAX_NODES = 100_000
DEFAULT_PODS = 110  # This is the kubelet's default.
DEFAULT_MAX_PENDING = 100


def _resources_only(quantities: dict[str, str]) -> dict[str, str]:
    for name in quantities:
        if not (name == PODS or name.startswith("attachable-volumes-") or is_resource(name)):
            raise ValueError(f"`{name[:64]}` is not a resource such as cpu, memory or nvidia.com/gpu")
    return quantities


Quantities = Annotated[dict[str, Quantity], AfterValidator(_resources_only)]
Positive = Annotated[int, Field(ge=1, le=1_000_000)]


class _Taint(Model):
    key: str
    value: NumberText = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]


class NodeGroup(Model):
    name: Name
    count: Positive = 1
    allocatable: Quantities
    requested: Quantities = {}  # Pods that are not ours request this much, throughout the replay.
    labels: dict[str, NumberText] = {}
    taints: list[_Taint] = []
    unschedulable: bool = False

    def nodes(self) -> Iterator[Node]:
        allocatable, requested = (
            {PODS: DEFAULT_PODS} | amounts_of(self.allocatable),
            amounts_of(self.requested),
        )
        taints = tuple(Taint(each.key, each.effect, each.value) for each in self.taints)
        for number in range(1, self.count + 1):
            name = f"{self.name}-{number}" if self.count > 1 else self.name
            yield Node(name, allocatable, requested, self.labels, taints, self.unschedulable)


class ShardSpec(Model):
    name: ShardName
    nodes: list[NodeGroup] = []
    max_pending: Positive | None = None
    slots: Positive | None = None
    takes_every_run: bool = False

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.slots and (self.nodes or self.max_pending):
            raise ValueError("give `slots` for a local shard, or `nodes` and `maxPending` for a cluster")
        return self

    @property
    def terms(self) -> ShardTerms:
        limit = self.slots or self.max_pending or DEFAULT_MAX_PENDING
        return ShardTerms(self.name, limit, bool(self.slots), self.takes_every_run)

    def all_nodes(self) -> list[Node]:
        return [node for group in self.nodes for node in group.nodes()]


class Fleet(Model):
    shards: Annotated[list[ShardSpec], Field(min_length=1)]
    queues: dict[Name, QueueSpec] = {}
    reserve_after_seconds: Seconds = 300


def read_fleet(path: Path) -> Fleet:
    document, *others = read_documents(path)
    try:
        fleet = Fleet.model_validate(document)
    except ValidationError as error:
        raise refusal(str(path), faults_of(error, "")) from None
    if faults := [("", "must have one document")] if others else list(_faults(fleet)):
        raise refusal(str(path), faults)
    return fleet


def _faults(fleet: Fleet) -> Iterator[Fault]:
    if sum(group.count for shard in fleet.shards for group in shard.nodes) > MAX_NODES:
        yield "shards", f"may have {MAX_NODES:,} nodes in all"
        return
    names = {"shards": [shard.name for shard in fleet.shards]}
    for index, shard in enumerate(fleet.shards):
        names[f"shards[{index}].nodes"] = [node.name for node in shard.all_nodes()]
    for field, given in names.items():
        yield from ((field, f"two are named {name}") for name, times in Counter(given).items() if times > 1)
    for name, spec in fleet.queues.items():
        yield from ((f"queues.{name}.{field}", reason) for field, reason in queue_faults(spec))
