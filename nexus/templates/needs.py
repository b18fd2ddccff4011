"""The Secrets and ConfigMaps that a template names. Each is an *item*, written `KIND/NAME`."""

from collections.abc import Iterator, Mapping
from typing import Any

SECRET = "Secret"
CONFIG_MAP = "ConfigMap"

Needs = Mapping[str, bool]  # For each item, this says whether a pod cannot start without it.

_REFERENCES = {
    "secretKeyRef": SECRET,
    "secretRef": SECRET,
    "configMapKeyRef": CONFIG_MAP,
    "configMapRef": CONFIG_MAP,
}
_MOUNTS = {"secretFileMounts": SECRET, "configurationFileMounts": CONFIG_MAP}
_TOO_LONG = 254  # No object has a name this long, so cutting a longer one here changes nothing.


def item_of(kind: str, name: str) -> str:
    return f"{kind}/{name[:_TOO_LONG]}"


def kind_and_name(item: str) -> tuple[str, str]:
    kind, _, name = item.partition("/")
    return kind, name


def needs_of(spec: Mapping[str, Any]) -> Needs:
    """Return the needs of a spec as it is written, which need not be valid beyond what its CRD demands."""
    needs: dict[str, bool] = {}
    for item, is_required in _mentions(spec.get("runtimeEnvironment") or {}):
        needs[item] = is_required or needs.get(item, False)
    return dict(sorted(needs.items()))


def _mentions(environment: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    sources = [variable.get("valueFrom") for variable in environment.get("environmentVariables") or ()]
    for source in (*sources, *(environment.get("mappedEnvironmentVariables") or ())):
        for field, reference in source.items() if isinstance(source, dict) else ():
            if field in _REFERENCES and isinstance(reference, dict) and reference.get("name"):
                yield item_of(_REFERENCES[field], str(reference["name"])), not reference.get("optional")
    for field, kind in _MOUNTS.items():
        for name in environment.get(field) or ():
            yield item_of(kind, name), True
