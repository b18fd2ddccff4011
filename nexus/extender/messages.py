"""pipego's messages. The fields are in the order of their numbers in `scheduler.proto`."""

import re
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from nexus import placement
from nexus.placement.amounts import CPU, MEMORY, STORAGE, Amounts
from nexus.placement.constraints import NodeAffinity, Toleration
from nexus.placement.filters import CORDON
from nexus.plugins.fetchers import HOST_LABEL
from nexus.plugins.models import Section

LABEL = "pipego/label"  # Plugins find a node's one label under this key.


def _from_digits(given: object) -> object:
    """Convert a string of digits to an integer, because Protobuf's JSON has 64-bit numbers as text."""
    return int(given) if isinstance(given, str) and re.fullmatch(r"-?[0-9]{1,19}", given) else given


Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_from_digits)]


class Resource(Section):
    milli_cpu: Int64 = Field(0, alias="milliCPU")
    memory: Int64 = 0
    storage: Int64 = 0

    @property
    def amounts(self) -> Amounts:
        return {CPU: self.milli_cpu, MEMORY: self.memory, STORAGE: self.storage}


class Task(Section):
    name: str = ""
    node_name: str = ""
    node_selectors: list[str] = []
    requested_resource: Resource = Resource()
    tolerates_unschedulable: bool = False

    def as_demand(self) -> placement.Demand:
        return placement.Demand(
            self.requested_resource.amounts,
            self.node_name,
            affinity=NodeAffinity.among(LABEL, self.node_selectors),
            tolerations=(Toleration(CORDON.key, "Exists"),) * self.tolerates_unschedulable,
            algorithm=self.name,
        )


class Node(Section):
    name: str = ""
    host: str = ""
    label: str = ""
    allocatable_resource: Resource = Resource()
    requested_resource: Resource = Resource()
    unschedulable: bool = False

    def as_node(self) -> placement.Node:
        return placement.Node(
            self.name,
            self.allocatable_resource.amounts,
            self.requested_resource.amounts,
            {LABEL: self.label, HOST_LABEL: self.host},
            unschedulable=self.unschedulable,
        )


class Spec(Section):
    task: Task = Task()
    nodes: list[Node] = []


class Metadata(Section):
    model_config = ConfigDict(extra="ignore")
    name: str = ""


class ServerRequest(Section):
    api_version: str = ""
    kind: str = ""
    metadata: Metadata = Metadata()
    spec: Spec = Spec()


class ServerReply(Section):
    name: str = ""
    error: str = ""
