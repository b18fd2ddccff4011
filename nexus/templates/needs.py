"""The objects that a template or a workgroup names. Each is an *item*, written `KIND/NAME`.

On a shard, an item in a queue's own namespace is written `KIND/NAMESPACE/NAME`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

SECRET = "Secret"
CONFIG_MAP = "ConfigMap"
CLAIM = "PersistentVolumeClaim"
NAMESPACE = "Namespace"

Needs = Mapping[str, bool]  # For each item, this says whether a pod cannot start without it.

# For each field of a pod that refers to objects, this has their kind.
_REFERENCES = {
    **dict.fromkeys(("secret", "secretRef", "secretKeyRef", "nodePublishSecretRef"), SECRET),
    **dict.fromkeys(("configMap", "configMapRef", "configMapKeyRef"), CONFIG_MAP),
    **dict.fromkeys(("persistentVolumeClaim", "dataSource", "dataSourceRef"), CLAIM),
    "imagePullSecrets": SECRET,
}
_MOUNTS = {"secretFileMounts": SECRET, "configurationFileMounts": CONFIG_MAP}
_TOO_LONG = 254  # No object has a name this long, so cutting a longer one here changes nothing.


def item_of(kind: str, name: str) -> str:
    return f"{kind}/{name[:_TOO_LONG]}"


def kind_and_name(item: str) -> tuple[str, str]:
    kind, _, name = item.partition("/")
    return kind, name


def in_namespace(item: str, namespace: str | None) -> str:
    return item.replace("/", f"/{namespace}/", 1) if namespace else item


def split_namespace(item: str) -> tuple[str, str | None]:
    """Undo `in_namespace`."""
    kind, name = kind_and_name(item)
    namespace, _, name = name.rpartition("/")
    return item_of(kind, name), namespace or None


def needs_on_shard(needs: Needs, namespace: str | None) -> Needs:
    if not namespace:
        return needs
    copies = {in_namespace(item, namespace): is_required for item, is_required in needs.items()}
    return {item_of(NAMESPACE, namespace): True, **copies}


def needs_of(*specs: Mapping[str, Any]) -> Needs:
    """Return the Secrets and ConfigMaps that these specs of templates and workgroups name.

    A spec need not be valid beyond what its CRD demands.
    """
    needs: dict[str, bool] = {}
    for item, is_required in (each for spec in specs for each in _mentions(spec)):
        needs[item] = is_required or needs.get(item, False)
    return dict(sorted(needs.items()))


def has_secrets(items: Iterable[str]) -> bool:
    return any(kind_and_name(item)[0] == SECRET for item in items)


def references_in(value: object) -> Iterator[tuple[str, bool]]:
    """Yield each item that a part of a pod refers to, and whether the pod cannot start without it."""
    if isinstance(value, list):
        for element in value:
            yield from references_in(element)
    elif isinstance(value, dict):
        for field, inner in value.items():
            for each in (inner if isinstance(inner, list) else [inner]) if field in _REFERENCES else ():
                if isinstance(each, dict) and (name := _name_in(each)):
                    is_optional = each.get("optional") or field == "imagePullSecrets"
                    yield item_of(_REFERENCES[field], name), not is_optional
            yield from references_in(inner)


def _name_in(reference: Mapping[str, Any]) -> str:
    name = reference.get("secretName") or reference.get("claimName") or reference.get("name") or ""
    return str(name).replace("/", "?")  # No object has a slash in its name, which would read as a namespace.


def _mentions(spec: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    environment = spec.get("runtimeEnvironment") or {}
    parts = [environment.get(field) for field in ("environmentVariables", "mappedEnvironmentVariables")]
    parts += [spec.get("podTemplate"), (spec.get("dispatch") or {}).get("podTemplate")]
    yield from (each for each in references_in(parts) if kind_and_name(each[0])[0] != CLAIM)
    for field, kind in _MOUNTS.items():
        for name in environment.get(field) or ():
            yield item_of(kind, _name_in({"name": name})), True
