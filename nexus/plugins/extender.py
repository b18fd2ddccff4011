"""A filter and a scorer that ask a server, in kube-scheduler's extender protocol."""

from collections.abc import Sequence
from typing import Any

import msgspec

from nexus.outgoing import HttpClient
from nexus.placement import Demand, Node, ShardFacts
from nexus.placement.amounts import PODS, quantities_of
from nexus.plugins.models import ExtenderSpec
from nexus.templates.units import parse_duration

SHARD_LABEL = "nexus.runs/shard"
QUEUE_LABEL = "nexus.runs/queue"
MAX_PRIORITY = 10
MAX_ANSWER_BYTES = 32 << 20


class ExtenderError(Exception):
    pass


class Extender:
    """An external scheduler extender.

    It is asked about one shard's nodes at a time, and only about nodes that we can see.
    """

    def __init__(self, spec: ExtenderSpec) -> None:
        self.timeout = float(parse_duration(spec.http_timeout))
        self._spec = spec
        # The client's deadline is later than the guard's, which counts the call as slow.
        self._http = HttpClient(self.timeout + 1, uses_proxy=False, idle_connections=4)

    def filter(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[str | None] | None:
        if not self._is_interested(demand, nodes):
            return None
        answer = go_fields(self._ask(self._spec.filter_verb, demand, shard, nodes))
        if answer.get("error"):
            raise ExtenderError(answer["error"])
        if answer.get("nodenames") is not None and (self._spec.node_cache_capable or not answer.get("nodes")):
            kept = set(answer["nodenames"])
        else:
            kept = {item["metadata"]["name"] for item in go_fields(answer.get("nodes")).get("items") or ()}
        reasons = {**(answer.get("failednodes") or {}), **(answer.get("failedandunresolvablenodes") or {})}
        return [
            reasons.get(node.name) or "refused by an extender"
            if node.is_real and node.name not in kept
            else None
            for node in nodes
        ]

    def score(self, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> list[float] | None:
        if not self._is_interested(demand, nodes):
            return None
        priorities = map(go_fields, self._ask(self._spec.prioritize_verb, demand, shard, nodes) or ())
        by_host = {each.get("host"): each.get("score") or 0 for each in priorities}
        if not all(0 <= score <= MAX_PRIORITY for score in by_host.values()):
            raise ExtenderError(f"its scores must be from 0 to {MAX_PRIORITY}")
        return [by_host.get(node.name, 0) * 100 / MAX_PRIORITY for node in nodes]

    def _is_interested(self, demand: Demand, nodes: Sequence[Node]) -> bool:
        managed = self._spec.managed_resources
        is_concerned = not managed or any(each.name in demand.requests for each in managed)
        return is_concerned and any(node.is_real for node in nodes)

    def _ask(self, verb: str, demand: Demand, shard: ShardFacts, nodes: Sequence[Node]) -> Any:
        real, by_name = [node for node in nodes if node.is_real], self._spec.node_cache_capable
        question = {
            "Pod": _pod(demand, shard),
            "Nodes": None if by_name else {"metadata": {}, "items": [_node(node, shard) for node in real]},
            "NodeNames": [node.name for node in real] if by_name else None,
        }
        answer = self._http.call(
            "POST",
            f"{self._spec.url_prefix.rstrip('/')}/{verb}",
            MAX_ANSWER_BYTES,
            content=msgspec.json.encode(question, enc_hook=dict),
            headers={"Content-Type": "application/json"},
        )
        if answer.status != 200:
            raise ExtenderError(f"it answered HTTP {answer.status}")
        return msgspec.json.decode(answer.body)


def go_fields(document: Any) -> dict[str, Any]:
    """Lower-case the field names. Go reads them in any letter case, and extenders rely on that."""
    return {name.lower(): value for name, value in (document or {}).items()}


def _pod(demand: Demand, shard: ShardFacts) -> dict[str, Any]:
    requests = quantities_of({name: amount for name, amount in demand.requests.items() if name != PODS})
    extended = {name: quantity for name, quantity in requests.items() if "/" in name}
    return {
        "metadata": {
            "name": demand.algorithm,
            "labels": {SHARD_LABEL: shard.name, QUEUE_LABEL: demand.queue},
            "annotations": demand.annotations,
        },
        "spec": {
            "containers": [{"name": "algorithm", "resources": {"requests": requests, "limits": extended}}],
            "nodeSelector": demand.node_selector,
            "affinity": {"nodeAffinity": demand.affinity},
            "tolerations": demand.tolerations,
        },
    }


def _node(node: Node, shard: ShardFacts) -> dict[str, Any]:
    return {
        "metadata": {"name": node.name, "labels": {**node.labels, SHARD_LABEL: shard.name}},
        "spec": {"taints": node.taints, "unschedulable": node.unschedulable},
        "status": {"allocatable": quantities_of(node.allocatable)},
    }
