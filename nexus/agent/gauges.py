"""The agent's metrics. Those about tiers have koordlet's names and labels, so its dashboards work."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from nexus.agent.view import View
from nexus.placement.amounts import CPU, RECLAIMED_RESOURCES, Amounts

_OF_NODE = ["node", "resource", "unit"]
_OF_CONTAINER = [*_OF_NODE, "pod_uid", "pod_name", "pod_namespace", "container_id", "container_name"]


class AgentGauges(Collector):
    def __init__(self, view: View, problems: Mapping[str, str | None]) -> None:
        self._view, self._problems = view, problems

    def collect(self) -> Iterator[GaugeMetricFamily]:
        is_aside = bool(self._view.sign_of_koordinator())
        yield GaugeMetricFamily(
            "nexus_agent_standing_aside",
            "Whether Koordinator runs here. If so, the koordlet_ ones are absent.",
            is_aside,
        )
        problems = GaugeMetricFamily(
            "nexus_agent_problem",
            "Whether the last step of cpu_report, mid_capacity or mid_limits failed.",
            labels=["duty"],
        )
        for controller, problem in self._problems.items():
            problems.add_metric([controller], bool(problem))
        yield problems
        if not is_aside:
            yield from self._of_tiers()

    def _of_tiers(self) -> Iterator[GaugeMetricFamily]:
        allocatable = GaugeMetricFamily(
            "koordlet_node_resource_allocatable",
            "The node's Mid and batch resources, in millicores or bytes.",
            labels=_OF_NODE,
        )
        for machine in self._view.nodes.items.values():
            self._add(allocatable, machine.allocatable)
        yield allocatable
        for side in ("requests", "limits"):
            gauge = GaugeMetricFamily(
                f"koordlet_container_resource_{side}", f"A container's {side} of them.", labels=_OF_CONTAINER
            )
            for pod in self._view.pods.items.values():
                for each in pod.containers if pod.is_live else ():
                    self._add(
                        gauge, getattr(each, side), pod.uid, pod.name, pod.namespace, each.id, each.name
                    )
            yield gauge

    def _add(self, gauge: GaugeMetricFamily, amounts: Amounts, *labels: str) -> None:
        for name, (_, plain) in RECLAIMED_RESOURCES.items():
            if name in amounts:
                gauge.add_metric(
                    [self._view.name, name, "integer" if plain == CPU else "byte", *labels], amounts[name]
                )
