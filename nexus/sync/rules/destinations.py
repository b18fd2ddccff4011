"""Which shards and namespaces get a copy of what. Whatever a template names goes only where it may run."""

from collections.abc import Collection, Mapping
from typing import Any

from nexus.sync.rules.digests import ObjectDigest
from nexus.templates.models import WORKGROUP_KIND
from nexus.templates.needs import Needs, item_of, kind_and_name, needs_of, needs_on_shard
from nexus.templates.tenancy import TemplateTerms, Tenant, why_barred

Originals = Mapping[str, ObjectDigest]


def belongs_on(shard: str, resource: ObjectDigest, originals: Originals) -> bool:
    """Return whether the shard gets a copy of a template or workgroup, which need not be valid.

    A template whose workgroup is missing goes nowhere.
    """
    spec = _spec_of(resource)
    if kind_and_name(resource.item)[0] == WORKGROUP_KIND:
        return shard in ([spec["cluster"]] if spec.get("cluster") else spec.get("clusters") or ())
    if spec.get("workgroupRef") is None:
        return True
    workgroup = originals.get(item_of(WORKGROUP_KIND, str(spec["workgroupRef"].get("name"))))
    return workgroup is not None and belongs_on(shard, workgroup, originals)


def needs_on(
    shard: str, resource: ObjectDigest, originals: Originals, tenants: Mapping[str, Tenant]
) -> list[Needs]:
    """Return what a template needs on the shard, once for each queue that may run it there."""

    def find(workgroup: str) -> ObjectDigest | None:
        return originals.get(item_of(WORKGROUP_KIND, workgroup))

    (kind, name), spec = kind_and_name(resource.item), _spec_of(resource)
    terms = TemplateTerms.of(name, spec, lambda workgroup: _spec_of(find(workgroup)))
    # A queue that is not known yet may turn out to have a namespace, to which these Secrets belong.
    if kind == WORKGROUP_KIND or (terms.queue and terms.queue not in tenants):
        return []
    needs = []
    for queue, tenant in tenants.items():
        named = tenant.workgroup_for((spec.get("workgroupRef") or {}).get("name"))
        workgroup = find(named) if named else None
        is_here = not named or (workgroup and belongs_on(shard, workgroup, originals))
        if is_here and tenant.allows(named) and not (tenant.is_retired or why_barred(terms, queue, tenants)):
            needs.append(needs_on_shard(needs_of(spec, _spec_of(workgroup)), tenant.namespace))
    return needs


def wanted_on(shards: Collection[str], originals: Originals, tenants: Mapping[str, Tenant]) -> set[str]:
    items: set[str] = set()
    for item, digest in originals.items():
        for shard in shards if digest.resource else ():
            if belongs_on(shard, digest, originals):
                items.update([item], *needs_on(shard, digest, originals, tenants))
    return items


def _spec_of(resource: ObjectDigest | None) -> Mapping[str, Any]:
    return ((resource and resource.resource) or {}).get("spec") or {}
