"""Giving a run more memory than its template does."""

import math

from nexus.templates.configuration import Configuration
from nexus.templates.models import TemplateSpec
from nexus.templates.resources import declared_limits, declared_requests
from nexus.templates.units import parse_quantity

MEBIBYTE = 1 << 20


def limit_of(spec: TemplateSpec) -> int:
    """Return the template's memory limit in bytes, or 0 if it has none."""
    return int(parse_quantity(declared_limits(spec.compute_resources).get("memory", "0")))


def capped(spec: TemplateSpec, wanted: float) -> int | None:
    """Return the size nearest to `wanted` that the template allows.

    Return None if that is no more than the current limit.
    """
    growth = spec.dispatch.memory_growth
    size = min(math.ceil(wanted / MEBIBYTE) * MEBIBYTE, int(parse_quantity(growth.max))) if growth else 0
    return size if size > limit_of(spec) > 0 else None


def next_size(spec: TemplateSpec) -> int | None:
    growth = spec.dispatch.memory_growth
    return capped(spec, limit_of(spec) * growth.factor) if growth else None


def resized(configuration: Configuration, size: int) -> Configuration:
    """Return the configuration with a new memory limit. The request keeps its share of the limit."""
    resources = configuration.spec.compute_resources
    limits, requests = declared_limits(resources), declared_requests(resources)
    if "memory" in requests:
        requests["memory"] = in_units(
            int(parse_quantity(requests["memory"]) * size / limit_of(configuration.spec))
        )
    document = configuration.as_manifest()
    document["spec"]["computeResources"] |= {
        "limits": limits | {"memory": in_units(size)},
        "requests": requests,
    }
    return Configuration.model_validate(document)


def takes_recommendations(configuration: Configuration) -> bool:
    """Return whether the run uses and updates the template's memory recommendation.

    A run whose request overrides memory does neither.
    """
    given = (configuration.overrides or {}).get("computeResources", {})
    is_set = "memoryLimit" in given or any("memory" in given.get(side, ()) for side in ("limits", "requests"))
    return configuration.spec.dispatch.memory_growth is not None and not is_set


def in_units(size: int) -> str:
    return f"{size // MEBIBYTE}Mi" if size % MEBIBYTE == 0 else str(size)
