"""Resources as whole numbers, the way kube-scheduler counts them: CPU in millicores, the rest in units."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from nexus.templates.tiers import EXCLUSIVE_CPUS, RECLAIMED, RESOURCES
from nexus.templates.units import is_in_bytes, parse_quantity

Amounts = Mapping[str, int]

CPU = "cpu"
MEMORY = "memory"
STORAGE = "ephemeral-storage"
GPU = "nvidia.com/gpu"
PODS = "pods"  # Every pod asks for one, so a limit on pods or runs is a limit on a resource.
# A queue counts a gang as one run under `PODS`, and its other members here.
MORE_PODS = "more-pods"

# What the allocation scorers take a container to use of a resource for which it states no request.
UNSTATED: Amounts = {CPU: 100, MEMORY: 200 << 20}

# For each reclaimed resource, its tier and the ordinary resource that it stands for.
RECLAIMED_RESOURCES = {name: (tier, plain) for tier in RECLAIMED for plain, name in RESOURCES[tier].items()}

_BINARY_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def amounts_of(quantities: Mapping[str, Any] | None) -> dict[str, int]:
    return {name: _amount(name == CPU, str(quantity)) for name, quantity in (quantities or {}).items()}


def quantities_of(amounts: Amounts) -> dict[str, str]:
    return {name: quantity_of(name, amount) for name, amount in amounts.items()}


def quantity_of(name: str, amount: int) -> str:
    """The exact amount in Kubernetes' notation."""
    if name == CPU:
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    for power in range(6, 0, -1) if amount and is_in_bytes(name) else ():
        if amount % 1024**power == 0:
            return f"{amount // 1024**power}{_BINARY_UNITS[power][:2]}"
    return str(amount)


def in_words(name: str, amount: int, adjective: str = "") -> str:
    """The amount in words, such as `2 free GPUs` or `1.5 GiB of memory`."""
    if name in RECLAIMED_RESOURCES:
        tier, name = RECLAIMED_RESOURCES[name]
        adjective = f"{adjective} {tier}".lstrip()
    adjective = adjective and f"{adjective} "
    if is_in_bytes(name):
        power = max(0, amount.bit_length() - 1) // 10
        return f"{round(amount / 1024**power, 2):g} {_BINARY_UNITS[power]} of {adjective}{name}"
    number = f"{amount / 1000:,.3f}".rstrip("0").rstrip(".") if name == CPU else f"{amount:,}"
    noun = {CPU: "CPU", PODS: "run", EXCLUSIVE_CPUS: "exclusive CPU"}.get(
        name, "GPU" if name.endswith("/gpu") else None
    )
    return f"{number} {adjective}" + (noun + "s" * (number != "1") if noun else name)


def total(parts: Iterable[Amounts]) -> Counter[str]:
    summed: Counter[str] = Counter()
    for part in parts:
        summed.update(part)
    return summed


def with_all_pods(amounts: Amounts) -> Amounts:
    """Return a queue's amounts with each member of a gang counted as a pod."""
    if not amounts.get(MORE_PODS):
        return amounts
    return {**amounts, PODS: amounts.get(PODS, 0) + amounts[MORE_PODS], MORE_PODS: 0}


def for_replicas(requests: Amounts, replicas: int | None) -> Amounts:
    """Return what a run counts for in its queue, if each of its pods has these requests."""
    if not replicas or replicas == 1:
        return requests
    return {name: amount * replicas for name, amount in requests.items()} | {PODS: 1, MORE_PODS: replicas - 1}


def pod_requests(
    spec: Mapping[str, Any],
    unstated: Amounts | None = None,
    side: str = "requests",
    status: Mapping[str, Any] | None = None,
) -> dict[str, int]:
    """What a pod holds of its node: the most that its containers ever ask for together, and its overhead.

    While a container is being resized in place, it counts as the largest of what it asks for, has been
    allotted and has. A resize that can never be met does not count.
    """
    status = status or {}
    statuses = *(status.get("containerStatuses") or ()), *(status.get("initContainerStatuses") or ())
    in_effect = {each["name"]: each for each in statuses if each.get("resources") is not None}
    # Kubernetes 1.33 replaced `status.resize` with the condition `PodResizePending`.
    is_infeasible = status.get("resize") == "Infeasible" or any(
        (each["type"], each.get("reason")) == ("PodResizePending", "Infeasible")
        for each in status.get("conditions") or ()
    )

    def of(container: Mapping[str, Any], *, is_resizable: bool = True) -> Counter[str]:
        sources = [(container.get("resources") or {}).get(side)]
        if is_resizable and (actual := in_effect.get(container.get("name"))):
            allotted = actual.get("allocatedResources") if side == "requests" else None
            sources = [*(() if is_infeasible else sources), actual["resources"].get(side), allotted]
        largest: dict[str, int] = {}
        for amounts in map(amounts_of, sources):
            largest |= {name: max(amount, largest.get(name, 0)) for name, amount in amounts.items()}
        return Counter({**(unstated or {}), **largest})

    sidecars: Counter[str] = Counter()
    while_starting: Counter[str] = Counter()
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            sidecars += of(container)
        else:
            while_starting |= sidecars + of(container, is_resizable=False)
    containers = total([sidecars, *map(of, spec.get("containers") or ())]) | while_starting
    as_a_whole = amounts_of((spec.get("resources") or {}).get(side))
    return dict(total([dict(containers) | as_a_whole, amounts_of(spec.get("overhead")), {PODS: 1}]))


@lru_cache(maxsize=4096)
def _amount(in_thousandths: bool, quantity: str) -> int:
    return math.ceil(parse_quantity(quantity) * (1000 if in_thousandths else 1))
