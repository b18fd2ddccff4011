"""Keeps runs from using Nexus's own accounts, Secrets and volumes. Each is an item, written `KIND/NAME`."""

from collections.abc import Collection, Mapping
from typing import Any

from nexus.templates.jobs.render import Manifest
from nexus.templates.needs import SECRET, item_of, kind_and_name, references_in

ACCOUNT = "ServiceAccount"

# A ConfigMap with this label lists the reserved items of its namespace under the key `objects`.
RESERVED_LABEL = "nexus.runs/reserved"
WHY_RESERVED = "it belongs to Nexus itself, and no run may use it"

# Such a Secret holds the values of a release, passwords included.
_HELM_RELEASE = item_of(SECRET, "sh.helm.release.")
# A template may name these accounts without meaning ours. Upstream's manifests name the second.
_USUAL_ACCOUNTS = ("default", "nexus")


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
    return {*(item for item, _ in references_in(pod)), *([item_of(ACCOUNT, account)] if account else [])}


def without_our_account(job: Manifest, reserved: Collection[str]) -> Manifest:
    """Keep our token from a pod that names a usual account.

    If that account is Nexus's own, the pod gets no token instead of one with our rights.
    """
    template = job["spec"]["template"]
    account = template["spec"].get("serviceAccountName") or "default"
    if account not in _USUAL_ACCOUNTS or item_of(ACCOUNT, account) not in reserved:
        return job
    volumes = template["spec"].get("volumes", ())
    sources = (source for volume in volumes for source in volume.get("projected", {}).get("sources", ()))
    # A pod that asks for a token in so many words keeps the account's name, and so is refused.
    if any("serviceAccountToken" in source for source in sources):
        pod = template["spec"] | {"serviceAccountName": account}
    else:
        pod = {field: value for field, value in template["spec"].items() if field != "serviceAccountName"}
        pod["automountServiceAccountToken"] = False
    return job | {"spec": job["spec"] | {"template": template | {"spec": pod}}}
