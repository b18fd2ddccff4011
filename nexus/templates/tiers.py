"""Koordinator's priority and QoS classes, exclusive CPUs, and what they make of a container's resources."""

import math
from collections.abc import Iterator, Mapping

from nexus.templates.fields import Fault
from nexus.templates.models import Dispatch, TemplateSpec
from nexus.templates.resources import container_resources
from nexus.templates.units import parse_quantity

QOS_LABEL = "koordinator.sh/qosClass"
CLASS_LABEL = "koordinator.sh/priority-class"
# Each tier also has the 999 priorities above its own.
PRIORITIES = {"prod": 9000, "mid": 7000, "batch": 5000, "free": 3000}
# Each tier requests these in place of `cpu` and `memory`. Reclaimed CPU is a plain number of millicores.
RESOURCES = {
    "prod": {"cpu": "cpu", "memory": "memory"},
    "mid": {"cpu": "kubernetes.io/mid-cpu", "memory": "kubernetes.io/mid-memory"},
    "batch": {"cpu": "kubernetes.io/batch-cpu", "memory": "kubernetes.io/batch-memory"},
}
RECLAIMED = ("mid", "batch")
# No Job has this resource. Placement and quotas count pinned CPUs under its name.
EXCLUSIVE_CPUS = "nexus.runs/exclusive-cpus"

Quantities = dict[str, str]


def class_name(tier: str) -> str:
    return f"koord-{tier}"


def qos_of(dispatch: Dispatch) -> str | None:
    return dispatch.qos or (None if dispatch.tier in (None, "prod") else "BE")


def tier_of_pod(labels: Mapping[str, str], priority: int | None) -> str:
    if CLASS_LABEL in labels:
        named = [tier for tier in PRIORITIES if class_name(tier) == labels[CLASS_LABEL]]
    else:
        named = [tier for tier, lowest in PRIORITIES.items() if lowest <= (priority or 0) < lowest + 1000]
    return named[0] if named else "batch" if labels.get(QOS_LABEL) == "BE" else "prod"


def resources_of(spec: TemplateSpec, *, has_fallen_back: bool = False) -> dict[str, Quantities]:
    """Return the container's `limits` and `requests`."""
    stated = container_resources(spec.compute_resources)
    limits, requests, dispatch = stated["limits"], stated["requests"], spec.dispatch
    if dispatch.exclusive_cpus:  # Only a Guaranteed pod is pinned.
        guaranteed = {"cpu": str(dispatch.exclusive_cpus), "memory": (requests | limits).get("memory", "0")}
        return {"limits": limits | guaranteed, "requests": requests | guaranteed}
    if dispatch.tier in RECLAIMED and not has_fallen_back:
        names = RESOURCES[dispatch.tier]
        return {"limits": _translated(limits, names), "requests": _translated(limits | requests, names)}
    return stated


def requests_in_effect(spec: TemplateSpec, *, has_fallen_back: bool = False) -> Quantities:
    """Return the requests that count. Kubernetes takes a limit without a request to be the request too."""
    stated, pinned = resources_of(spec, has_fallen_back=has_fallen_back), spec.dispatch.exclusive_cpus
    return stated["limits"] | stated["requests"] | ({EXCLUSIVE_CPUS: str(pinned)} if pinned else {})


def tier_faults(spec: TemplateSpec) -> Iterator[Fault]:
    dispatch, qos = spec.dispatch, qos_of(spec.dispatch)
    requests = requests_in_effect(spec, has_fallen_back=True)
    cpu, memory = (parse_quantity(requests.get(name, "0")) for name in ("cpu", "memory"))
    if qos == "BE" and dispatch.tier in (None, "prod"):
        yield "dispatch.qos", "Koordinator takes BE only with the tier mid, batch or free"
    elif qos == "LSR" and dispatch.tier != "prod":
        yield "dispatch.qos", "Koordinator takes LSR only with the tier prod"
    elif dispatch.tier == "batch" and qos != "BE":
        yield "dispatch.qos", "Koordinator takes the tier batch only with BE"
    elif qos in ("LSE", "LSR") and (dispatch.tier in RECLAIMED or not cpu or cpu % 1):
        yield (
            "dispatch.qos",
            f"Koordinator takes {qos} only with a request for a whole number of ordinary CPUs",
        )
    if dispatch.exclusive_cpus and qos in ("LS", "BE"):
        yield "dispatch.exclusiveCpus", f"cannot go with the QoS {qos}, whose pods share their CPUs"
    elif dispatch.exclusive_cpus and not memory:
        yield "dispatch.exclusiveCpus", "needs `computeResources.limits.memory`, or the pod is not Guaranteed"
    if dispatch.tier in RECLAIMED and not (cpu and memory):
        yield (
            "dispatch.tier",
            "needs cpu and memory in `computeResources`, or nothing would hold its runs back",
        )
    if any(EXCLUSIVE_CPUS in side for side in container_resources(spec.compute_resources).values()):
        yield "dispatch.exclusiveCpus", f"is the way to ask for {EXCLUSIVE_CPUS}, which no node has"
    if dispatch.fallback and dispatch.tier not in RECLAIMED:
        yield "dispatch.fallback", "is only for the tiers mid and batch"


def _translated(quantities: Quantities, names: Mapping[str, str]) -> Quantities:
    return {
        names.get(name, name): str(math.ceil(parse_quantity(amount) * 1000)) if name == "cpu" else amount
        for name, amount in quantities.items()
    }
