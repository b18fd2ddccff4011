"""Lists of nodes and pods in the format of Alibaba's 2023 GPU cluster trace."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from nexus.placement import Demand, Node
from nexus.placement.amounts import CPU, GPU, MEMORY
from nexus.placement.constraints import NodeAffinity
from nexus.placement.gpus import GPU_MILLI, MODEL_LABEL, WHOLE, with_idle_gpus
from nexus.simulator.rows import Reader, Row
from nexus.tables.lines import BadLine

MAX_GPUS_ON_NODE = 256

Amount = Annotated[int, Field(ge=0, le=10**12)]
Gpus = Annotated[int, Field(ge=0, le=MAX_GPUS_ON_NODE)]

_UNUSED = ("name", "qos", "pod_phase", "creation_time", "deletion_time", "scheduled_time")


class _NodeRow(Row):
    sn: Annotated[str, Field(min_length=1)]
    cpu_milli: Amount
    memory_mib: Amount
    gpu: Gpus
    model: str = ""


class _PodRow(Row):
    cpu_milli: Amount
    memory_mib: Amount
    num_gpu: Gpus
    gpu_milli: Annotated[int, Field(ge=0, le=WHOLE)]
    gpu_spec: str = ""

    @model_validator(mode="after")
    def _shares_one_device(self) -> Self:
        if self.num_gpu > 1 and self.gpu_milli < WHOLE:
            raise ValueError("`gpu_milli` may be below 1000 only when `num_gpu` is 1")
        return self


def read_nodes(path: Path, reader: Reader) -> list[Node]:
    nodes: dict[str, Node] = {}
    with reader.rows(path, _NodeRow) as rows:
        for line, row in rows:
            if row.sn in nodes:
                raise BadLine(line, f"the node {row.sn[:50]!r} is there twice")
            allocatable = {CPU: row.cpu_milli, MEMORY: row.memory_mib << 20}
            labels = {MODEL_LABEL: row.model.upper()}
            nodes[row.sn] = with_idle_gpus(Node(row.sn, allocatable, labels=labels), row.gpu)
    return list(nodes.values())


def read_pods(path: Path, reader: Reader) -> list[Demand]:
    with reader.rows(path, _PodRow, _UNUSED) as rows:
        pods, odd = [], []
        for line, row in rows:
            pods.append(_demand(row))
            odd += [line] * (bool(row.num_gpu) != bool(row.gpu_milli))
    if odd:
        reader.note(
            f"Rows with only one of num_gpu and gpu_milli ask for no GPU: {len(odd):,}, from line {odd[0]}."
        )
    return pods


def _demand(row: _PodRow) -> Demand:
    requests = {CPU: row.cpu_milli, MEMORY: row.memory_mib << 20, GPU_MILLI: row.num_gpu * row.gpu_milli}
    requests |= {GPU: row.num_gpu} if row.num_gpu and row.gpu_milli == WHOLE else {}
    models = sorted({model.strip().upper() for model in row.gpu_spec.split("|")} - {""})
    return Demand(requests, affinity=NodeAffinity.among(MODEL_LABEL, models if requests[GPU_MILLI] else ()))
