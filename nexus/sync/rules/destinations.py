"""Which shards get a copy of what. A template and all that it names go only where it may run."""

from collections.abc import Collection, Mapping

from nexus.sync.rules.digests import Holding
from nexus.templates.models import WORKGROUP_KIND
from nexus.templates.needs import item_of, kind_and_name, needs_of


def belongs_on(shard: str, resource: Holding, originals: Mapping[str, Holding]) -> bool:
    """The template or workgroup need not be valid. A template whose workgroup is missing goes nowhere."""
    spec = (resource.resource or {}).get("spec") or {}
    if kind_and_name(resource.item)[0] == WORKGROUP_KIND:
        return shard in ([spec["cluster"]] if spec.get("cluster") else spec.get("clusters") or ())
    if spec.get("workgroupRef") is None:
        return True
    workgroup = originals.get(item_of(WORKGROUP_KIND, str(spec["workgroupRef"].get("name"))))
    return workgroup is not None and belongs_on(shard, workgroup, originals)


def wanted_on(shards: Collection[str], originals: Mapping[str, Holding]) -> set[str]:
    items = set()
    for item, holding in originals.items():
        if holding.resource and any(belongs_on(shard, holding, originals) for shard in shards):
            items |= {item, *needs_of(holding.resource.get("spec") or {})}
    return items
