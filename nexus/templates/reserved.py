"""Keeps runs from using Nexus's own accounts, Secrets and volumes. Each is an item, written `KIND/NAME`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from nexus.templates.job import Manifest
from nexus.templates.needs import CONFIG_MAP, SECRET, item_of, kind_and_name

ACCOUNT = "ServiceAccount"
CLAIM = "PersistentVolumeClaim"

# A ConfigMap with this label lists the reserved items of its namespace under the key `objects`.
RESERVED_LABEL = "nexus.runs/reserved"
WHY_RESERVED = "it belongs to Nexus itself, and no run may use it"

# Such a Secret holds the values of a release, passwords included.
_HELM_RELEASE = item_of(SECRET, "sh.helm.release.")
# A template may name these accounts without meaning ours. Upstream's manifests name the second.
_USUAL_ACCOUNTS = ("default", "nexus")
# For each field of a pod that refers to an object, this has the object's kind and the fields that may hold
# its name.
_REFERENCES = {
    "secret": (SECRET, ("secretName", "name")),
    "secretRef": (SECRET, ("name",)),
    "secretKeyRef": (SECRET, ("name",)),
    "configMap": (CONFIG_MAP, ("name",)),
    "configMapRef": (CONFIG_MAP, ("name",)),
    "configMapKeyRef": (CONFIG_MAP, ("name",)),
    "persistentVolumeClaim": (CLAIM, ("claimName",)),
}


def listed_in(config_map: Mapping[str, Any]) -> frozenset[str]:
    is_list = RESERVED_LABEL in (config_map["metadata"].get("labels") or {})
    return frozenset((config_map.get("data") or {}).get("objects", "").split() if is_list else ())


def is_reserved(item: str, reserved: Collection[str]) -> bool:
    return item in reserved or item.startswith(_HELM_RELEASE)


def why_refused(item: str) -> str:
    kind, name = kind_and_name(item)
    return f"The template names {kind} {name}: {WHY_RESERVED}."


def items_named_by(job: Manifest) -> set[str]:
    pod = job["spec"]["template"]["spec"]
    account = pod.get("serviceAccountName")
    return {*_references(pod), *([item_of(ACCOUNT, account)] if account else [])}


def without_our_account(job: Manifest, reserved: Collection[str]) -> Manifest:
    """Keep our token from a pod that names a usual account.

    If that account is Nexus's own, the pod gets no token instead of one with our rights.
    """
    template = job["spec"]["template"]
    account = template["spec"].get("serviceAccountName") or "default"
    if account not in _USUAL_ACCOUNTS or item_of(ACCOUNT, account) not in reserved:
        return job
    pod = {field: value for field, value in template["spec"].items() if field != "serviceAccountName"}
    pod["automountServiceAccountToken"] = False
    return job | {"spec": job["spec"] | {"template": template | {"spec": pod}}}


def _references(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for element in value:
            yield from _references(element)
    elif isinstance(value, dict):
        for field, inner in value.items():
            if field in _REFERENCES and isinstance(inner, dict):
                kind, name_fields = _REFERENCES[field]
                yield from (item_of(kind, str(inner[each])) for each in name_fields if each in inner)
            yield from _references(inner)
