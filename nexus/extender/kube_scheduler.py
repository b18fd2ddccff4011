"""Implements the extender's side of kube-scheduler's extender protocol."""

import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, structs

from nexus.errors import InvalidRequest
from nexus.extender.pipego_plugins import FILTERS
from nexus.placement import Demand, Node, ShardFacts
from nexus.placement.defaults import REQUIRED_FILTERS
from nexus.placement.engine import Engine
from nexus.placement.plugins import Policy
from nexus.plugins.extender import MAX_PRIORITY, QUEUE_LABEL, go_fields
from nexus.plugins.policy_file import PolicyFile
from nexus.runs.text.placements import NodeVerdict
from nexus.shards.kubernetes.nodes import read_node
from nexus.templates.jobs.labels import ALGORITHM

T = TypeVar("T")

# kube-scheduler has applied its own versions of these filters, and knows better what is on each node.
_LEFT_TO_THE_SCHEDULER = {*(each.name for each in REQUIRED_FILTERS), *FILTERS}


class _Metadata(Struct):
    name: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class _Object(Struct):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: dict[str, Any] | None = None


class Question(Struct):
    demand: Demand
    nodes: list[Node]
    items: list[Any] | None  # These are the nodes as they were sent, or None if only their names were.


def read_question(body: bytes) -> Question:
    fields = _part("The body", lambda: go_fields(msgspec.json.decode(body, type=dict[str, Any])))
    demand = _part("Pod", lambda: _demand(msgspec.convert(fields.get("pod"), _Object)))
    if fields.get("nodes") is None:
        names = _part("NodeNames", lambda: msgspec.convert(fields.get("nodenames"), list[str]))
        return Question(demand, [Node(name) for name in names], None)
    items = _part(
        "Nodes.items", lambda: msgspec.convert(go_fields(fields["nodes"]).get("items") or [], list[Any])
    )
    return Question(
        demand,
        [_part(f"Nodes.items[{index}]", partial(_node, item)) for index, item in enumerate(items)],
        items,
    )


class ExtenderService:
    def __init__(self, file: PolicyFile, shard: str, watched: Mapping[str, Node]) -> None:
        """`watched` has the nodes with what their pods request, which kube-scheduler does not send."""
        self._file, self._shard, self._watched = file, ShardFacts(shard), watched
        self._lock = threading.Lock()
        self._policy: Policy | None = None

    def filter(self, question: Question) -> dict[str, Any]:
        verdicts = self._examine(question, is_scoring=False)
        kept = [index for index, each in enumerate(verdicts) if not each.rejection]
        items = question.items
        return {
            "Nodes": None if items is None else {"metadata": {}, "items": [items[index] for index in kept]},
            "NodeNames": [verdicts[index].name for index in kept] if items is None else None,
            "FailedNodes": {each.name: ": ".join(each.rejection) for each in verdicts if each.rejection},
            "FailedAndUnresolvableNodes": {},
            "Error": "",
        }

    def prioritize(self, question: Question) -> list[dict[str, Any]]:
        """Score the nodes from 0 to 10.

        The scale spans only the totals at hand, or a small lead would be lost.
        """
        verdicts = self._examine(question, is_scoring=True)
        totals = [each.total for each in verdicts]
        lowest, highest = min(totals, default=0), max(totals, default=0)
        return [
            {"Host": each.name, "Score": (each.total - lowest) * MAX_PRIORITY // (highest - lowest or 1)}
            for each in verdicts
        ]

    def _examine(self, question: Question, *, is_scoring: bool) -> list[NodeVerdict]:
        if not question.nodes:
            return []
        nodes = [self._occupied(node, is_sent=question.items is not None) for node in question.nodes]
        with self._lock:
            if (policy := self._file.policy) is not self._policy:
                self._policy, self._engines = policy, _engines(policy)
            engine = self._engines[is_scoring]
            engine.show(self._shard, nodes, (), time.monotonic())
            return engine.examine(question.demand, [self._shard.name])[self._shard.name]

    def _occupied(self, node: Node, *, is_sent: bool) -> Node:
        watched = self._watched.get(node.name, node)
        return (
            structs.replace(node, requested=watched.requested, padding=watched.padding)
            if is_sent
            else watched
        )


def _engines(policy: Policy) -> tuple[Engine, Engine]:
    """Return one engine that filters and one that scores.

    All filters must pass, even if to pipego's clients they are a chain.
    """
    filters = tuple(each for each in policy.filters if each.name not in _LEFT_TO_THE_SCHEDULER)
    fetchers = policy.fetchers
    return Engine(Policy(filters, (), fetchers if filters else ())), Engine(
        Policy((), policy.scorers, fetchers)
    )


def _demand(pod: _Object) -> Demand:
    labels = pod.metadata.labels or {}
    return structs.replace(
        Demand.of_pod(pod.spec or {}),
        algorithm=labels.get(ALGORITHM, pod.metadata.name),
        queue=labels.get(QUEUE_LABEL, ""),
        annotations=pod.metadata.annotations or {},
    )


def _node(item: Any) -> Node:
    if not msgspec.convert(item, _Object).metadata.name:
        raise ValueError("it has no `metadata.name`")
    return read_node(item)


def _part(name: str, read: Callable[[], T]) -> T:
    try:
        return read()
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise InvalidRequest(f"{name}: {error}") from None
    except (TypeError, AttributeError):
        raise InvalidRequest(f"{name}: it does not have the form that Kubernetes gives it") from None
