"""Which shards get a copy of what. A template and all that it names go only where it may run."""

from collections.abc import Collection, Mapping

from nexus.sync.rules.digests import ObjectDigest
from nexus.templates.models import WORKGROUP_KIND
from nexus.templates.needs import item_of, kind_and_name, needs_of


def belongs_on(shard: str, resource: ObjectDigest, originals: Mapping[str, ObjectDigest]) -> bool:
    """Return whether the shard gets a copy of a template or workgroup, which need not be valid.

    A template whose workgroup is missing goes nowhere.
    """
    spec = (resource.resource or {}).get("spec") or {}
    if kind_and_name(resource.item)[0] == WORKGROUP_KIND:
        return shard in ([spec["cluster"]] if spec.get("cluster") else spec.get("clusters") or ())
    if spec.get("workgroupRef") is None:
        return True
    workgroup = originals.get(item_of(WORKGROUP_KIND, str(spec["workgroupRef"].get("name"))))
    return workgroup is not None and belongs_on(shard, workgroup, originals)


def wanted_on(shards: Collection[str], originals: Mapping[str, ObjectDigest]) -> set[str]:
    items = set()
    for item, digest in originals.items():
        if digest.resource and any(belongs_on(shard, digest, originals) for shard in shards):
            items |= {item, *needs_of(digest.resource.get("spec") or {})}
    return items
