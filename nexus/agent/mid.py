"""Computes a node's Mid capacity, by Koordinator's formula and a forecast of what prod pods leave idle."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Literal

from msgspec import Struct
from pydantic import Field

from nexus.agent.view import Machine, Pod
from nexus.placement.amounts import CPU, MEMORY, Amounts, total
from nexus.templates.fields import Model
from nexus.templates.tiers import RESOURCES

BUCKETS = 24

Percent = Annotated[int, Field(ge=0, le=100)]
Minutes = Annotated[float, Field(ge=0, le=1_000_000)]


class MidSettings(Model):
    """The settings of the Mid tier.

    Those up to `degradeTimeMinutes` have Koordinator's names and defaults.
    """

    mid_reclaim_mode: Literal["dynamic", "static"] = "dynamic"
    cpu_threshold: Percent = Field(100, alias="midCPUThresholdPercent")
    memory_threshold: Percent = Field(100, alias="midMemoryThresholdPercent")
    mid_unallocated_percent: Percent = 0
    static_cpu: Percent = Field(0, alias="midStaticCPUReservedPercent")
    static_memory: Percent = Field(0, alias="midStaticMemoryReservedPercent")
    degrade_time_minutes: Annotated[Minutes, Field(gt=0)] = 15
    warm_up_minutes: Minutes = 30
    peak_minutes: Annotated[Minutes, Field(gt=0)] = 24 * 60
    safety_margin_percent: Annotated[int, Field(ge=0, le=1000)] = 10
    sample_seconds: Annotated[float, Field(ge=0.1, le=600)] = 15


class Measurement(Struct):
    node_usage: Amounts | None
    system_usage: Amounts = {}
    prod_reclaimable: Amounts | None = None


def mid_allocatable(
    machine: Machine, annotated: Amounts, pods: Iterable[Pod], measured: Measurement, settings: MidSettings
) -> dict[str, int]:
    """Return the node's Mid capacity. `annotated` is the reservation in the Node's annotation."""
    of_prod = total(pod.requests for pod in pods if pod.is_live and pod.tier == "prod")
    percents = {
        CPU: (settings.cpu_threshold, settings.static_cpu),
        MEMORY: (settings.memory_threshold, settings.static_memory),
    }
    amounts = {}
    for name, (threshold, static) in percents.items():
        capacity = machine.capacity.get(name, 0)
        reserved = max(
            capacity - machine.allocatable.get(name, 0),
            annotated.get(name, 0),
            measured.system_usage.get(name, 0),
        )
        amount = max(capacity - reserved - of_prod[name], 0) * settings.mid_unallocated_percent // 100
        if measured.prod_reclaimable is not None and measured.node_usage is not None:
            amount += max(0, min(measured.prod_reclaimable[name], capacity - measured.node_usage[name]))
        if settings.mid_reclaim_mode == "static":
            amount = capacity * static // 100
        amounts[RESOURCES["mid"][name]] = min(amount, capacity * threshold // 100)
    return amounts


class _History(Struct):
    since: float
    peaks: dict[int, Amounts] = {}  # There is one peak for each part of the window.


class Forecast:
    """Expects each pod to use its recent peak and a margin. Nothing is reclaimed from a new pod."""

    def __init__(self, settings: MidSettings) -> None:
        self._settings = settings
        self._histories: dict[str, _History] = {}

    def reclaimable(
        self, pods: Iterable[Pod], usage: Mapping[str, Amounts], pinned: Collection[str], now: float
    ) -> Amounts:
        """Record `usage`, and return what prod pods will not use.

        `usage` and `pinned` go by the pods' UIDs.
        """
        settings, histories = self._settings, {}
        bucket, spare = int(now // (settings.peak_minutes * 60 / BUCKETS)), {CPU: 0, MEMORY: 0}
        for pod in pods:
            if not (pod.is_live and pod.tier == "prod" and pod.uid in usage):
                continue
            history = histories[pod.uid] = self._histories.get(pod.uid) or _History(now)
            peaks = history.peaks = {at: each for at, each in history.peaks.items() if at >= bucket - BUCKETS}
            peaks[bucket] = {
                name: max(usage[pod.uid][name], peaks.get(bucket, {}).get(name, 0)) for name in spare
            }
            for name in spare:
                expected = (
                    max(each[name] for each in peaks.values()) * (100 + settings.safety_margin_percent) // 100
                )
                # Nothing else can run on a pinned CPU, however idle.
                lends = now - history.since >= settings.warm_up_minutes * 60 and not (
                    name == CPU and pod.uid in pinned
                )
                unused = pod.requests.get(name, 0) - expected
                spare[name] += unused if lends else min(0, unused)
        self._histories = histories
        return {name: max(0, amount) for name, amount in spare.items()}
