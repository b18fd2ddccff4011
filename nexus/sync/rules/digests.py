"""An object that can be copied, reduced to what tells whether its copy is current."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from nexus.templates.jobs.reserved import ACCOUNT, listed_in
from nexus.templates.models import API_GROUP, API_VERSION, TEMPLATE_KIND, WORKGROUP_KIND
from nexus.templates.needs import CONFIG_MAP, SECRET, item_of

OWNER_LABEL = f"{API_GROUP}/configuration-owner"
CONTROLLER_LABELS = {f"{API_GROUP}/controller-app": "nexus-configuration-controller"}
RESOURCE_KINDS = (TEMPLATE_KIND, WORKGROUP_KIND)
# These fields are copied. Runs wait for the first two kinds, so those go first.
CONTENT = {
    SECRET: ("type", "data"),
    CONFIG_MAP: ("data", "binaryData"),
    TEMPLATE_KIND: ("spec",),
    WORKGROUP_KIND: ("spec",),
}

_ACCOUNT_TOKEN = "kubernetes.io/service-account-token"
_CLUSTER_AUTHORITY = item_of(CONFIG_MAP, "kube-root-ca.crt")  # Each cluster makes its own copy of this.

Document = dict[str, Any]


class ObjectDigest(msgspec.Struct, frozen=True):
    item: str
    uid: str
    version: str  # The version changes with the content.
    digest: bytes  # This is a digest of the content. A Secret's data is not kept.
    owner: str | None  # This is the alias of whoever copied the object here.
    has_owner_references: bool = False
    is_bound_to_its_cluster: bool = False
    resource: Document | None = None  # A template or a workgroup is kept whole.
    reserves: frozenset[str] = frozenset()  # The object lists these items as Nexus's own.
    token_of: str | None = None  # This is the service account whose token the object holds, as an item.


def digest_object(kind: str, document: Document) -> ObjectDigest:
    metadata = document["metadata"]
    metadata.pop("managedFields", None)
    content = msgspec.json.encode([document.get(field) or None for field in CONTENT[kind]], order="sorted")
    item = item_of(kind, metadata["name"])
    is_resource = kind in RESOURCE_KINDS  # Writing a resource's status changes its resourceVersion.
    account = (metadata.get("annotations") or {}).get("kubernetes.io/service-account.name")
    return ObjectDigest(
        item=item,
        uid=metadata["uid"],
        version=f"{metadata['uid']}/{metadata['generation' if is_resource else 'resourceVersion']}",
        digest=hashlib.blake2b(content, digest_size=16).digest(),
        owner=(metadata.get("labels") or {}).get(OWNER_LABEL),
        has_owner_references=bool(metadata.get("ownerReferences")),
        is_bound_to_its_cluster=document.get("type") == _ACCOUNT_TOKEN or item == _CLUSTER_AUTHORITY,
        resource=document if is_resource else None,
        reserves=listed_in(document) if kind == CONFIG_MAP else frozenset(),
        token_of=item_of(ACCOUNT, account) if account else None,
    )


def reserved_among(digests: Mapping[str, ObjectDigest], known: Collection[str]) -> frozenset[str]:
    """Return Nexus's own items.

    They are the `known` ones, those that a ConfigMap lists, and the tokens of such accounts.
    """
    listed = frozenset(known).union(*(digest.reserves for digest in digests.values()))
    return listed | {item for item, digest in digests.items() if digest.token_of in listed}


def copy_of(kind: str, original: Document, alias: str, replaces: Document | None = None) -> Document:
    """Return the copy to write on a shard.

    The original's labels are left out, because a tool that tracks objects by label would take the copy for
    its own. The copy has no owner references, so that deleting a template on the shard does not delete the
    copy too.
    """
    kept = ("labels", "annotations", "finalizers", "resourceVersion", "uid")
    metadata = {
        field: value for field, value in (replaces or {}).get("metadata", {}).items() if field in kept
    }
    metadata["name"] = original["metadata"]["name"]
    metadata["labels"] = {**metadata.get("labels", {}), **CONTROLLER_LABELS, OWNER_LABEL: alias}
    return {
        "apiVersion": API_VERSION if kind in RESOURCE_KINDS else "v1",
        "kind": kind,
        "metadata": metadata,
        **{field: original[field] for field in CONTENT[kind] if field in original},
    }
