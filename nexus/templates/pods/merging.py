"""Merges a `podTemplate` into a pod, as Kubernetes applies a strategic merge patch."""

from collections.abc import Iterator
from typing import Any

from nexus.templates.fields import KubernetesObject

OUR_CONTAINER = "algorithm"
REQUIRED_AFFINITY = "requiredDuringSchedulingIgnoredDuringExecution"

# The entries of these lists are matched by a field. Any other list replaces the one before it.
MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "imagePullSecrets": "name",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
# A volume or a variable has one source, so two entries of one name cannot be mixed.
_REPLACED_WHOLE = ("volumes", "env")
# Kubernetes would replace these lists, and so drop what another field of the template has asked for.
_JOINED = ("tolerations", "envFrom")


def merged(base: Any, patch: Any, field: str = "") -> Any:
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {name: merged(base.get(name), value, name) for name, value in patch.items()}
    if not (isinstance(base, list) and isinstance(patch, list)):
        return patch
    if key := MERGE_KEYS.get(field):
        entries = {entry.get(key): entry for entry in base}
        for entry in patch:
            earlier = None if field in _REPLACED_WHOLE else entries.get(entry.get(key))
            entries[entry.get(key)] = merged(earlier, entry)
        return list(entries.values())
    if field == "nodeSelectorTerms":
        return [_both(first, second) for first in base for second in patch] or base or patch
    return [*base, *(entry for entry in patch if entry not in base)] if field in _JOINED else patch


def containers_of(pod_template: KubernetesObject) -> Iterator[tuple[str, KubernetesObject]]:
    """Yield each container, with its path from the `podTemplate`."""
    for field in ("containers", "initContainers"):
        for index, container in enumerate(pod_template.get("spec", {}).get(field, ())):
            yield f"spec.{field}[{index}]", container


def _both(first: KubernetesObject, second: KubernetesObject) -> KubernetesObject:
    """Return a term that matches the nodes which match both."""
    return {field: [*first.get(field, ()), *second.get(field, ())] for field in first | second}
