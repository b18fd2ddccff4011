"""A container's limits and requests, from either form of `computeResources`."""

import re
from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction

from nexus.templates.models import ComputeResources
from nexus.templates.units import parse_quantity

DEFAULT_CPU_SHARE = Decimal("0.1")

# This refuses the prefixes of a ResourceQuota, and `nvidia.com/GPU`, because no pod asks for either.
_RESOURCE = re.compile(
    r"cpu|memory|ephemeral-storage|hugepages-\w+|(?!requests\.|limits\.)[a-z0-9.-]+/(gpu|(?!(?i:gpu)$)[\w.-]+)"
)


def is_resource(name: str) -> bool:
    return bool(_RESOURCE.fullmatch(name))


def declared_limits(resources: ComputeResources) -> dict[str, str]:
    deprecated = {"cpu": resources.cpu_limit, "memory": resources.memory_limit}
    return dict(resources.limits) or {name: amount for name, amount in deprecated.items() if amount}


def declared_requests(resources: ComputeResources) -> dict[str, str]:
    if resources.requests:
        return dict(resources.requests)
    requests = declared_limits(resources)
    if "cpu" in requests:
        millicores = parse_quantity(requests["cpu"]) * _cpu_share(resources) * 1000
        requests["cpu"] = f"{millicores.to_integral_value(ROUND_HALF_UP):f}m"
    return requests


def container_resources(resources: ComputeResources) -> dict[str, dict[str, str]]:
    return {
        "limits": declared_limits(resources) | resources.custom_resources,
        "requests": declared_requests(resources) | resources.custom_resources,
    }


def share_of_limit(resources: ComputeResources, name: str) -> Fraction:
    """Return the request divided by the limit.

    If either is missing, return the share that `declared_requests` would give.
    """
    limit = parse_quantity(declared_limits(resources).get(name, "0"))
    request = parse_quantity(declared_requests(resources).get(name, str(limit)))
    if limit and request:
        return Fraction(request) / Fraction(limit)
    return Fraction(_cpu_share(resources) if name == "cpu" else 1)


def requests_above_limits(requests: dict[str, str], limits: dict[str, str]) -> list[str]:
    return [
        name
        for name, amount in requests.items()
        if name in limits and parse_quantity(amount) > parse_quantity(limits[name])
    ]


def _cpu_share(resources: ComputeResources) -> Decimal:
    with suppress(ArithmeticError):
        share = Decimal(resources.default_resource_quota or DEFAULT_CPU_SHARE)
        if share.is_finite() and share >= 0:
            return min(share, Decimal(1))
    return DEFAULT_CPU_SHARE
