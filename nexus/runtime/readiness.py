"""Which shards lack a Secret, a ConfigMap or a namespace that waiting runs need."""

from collections.abc import Iterable, Mapping, Sequence

from nexus.admission.capacity import ShardLoad
from nexus.admission.lanes import Lane
from nexus.runtime.context import Context
from nexus.store.queries import waiting
from nexus.store.queries.fleet import sync_statuses
from nexus.sync.rules.statuses import first_missing
from nexus.templates.needs import NAMESPACE, Needs, kind_and_name


def needs_of_lanes(context: Context, lanes: Iterable[Lane]) -> dict[str, Needs]:
    """The Secrets and ConfigMaps that the lanes need, by `Lane.needs`. An emptied lane may be missing."""
    known = context.known_needs
    found = {}
    for lane in lanes:
        if needs := known.get(lane.needs):
            found[lane.needs] = needs
        elif lane.needs:
            for stored in context.database.read(waiting.first_configuration_ids, lane):
                if context.is_readable(stored, lane.queue):
                    found[lane.needs] = known[lane.needs] = context.configuration(stored).needs
                    break
    return found


def note_missing_dependencies(
    context: Context, loads: Sequence[ShardLoad], needs_by_id: Mapping[str, Needs]
) -> None:
    """Replace each load's `missing_dependencies` with what its shard lacks of those needs."""
    clusters = [load for load in loads if not load.terms.is_local]
    for load in clusters:
        load.missing_dependencies = {}
    if not (clusters and needs_by_id):
        return
    items = sorted({item for needs in needs_by_id.values() for item in needs})
    by_shard = context.database.read(sync_statuses.of_items, items)
    # Where nothing is copied, we know only whether a queue's namespace takes Jobs.
    without_copies = {
        needs_id: {item: True for item in needs if kind_and_name(item)[0] == NAMESPACE}
        for needs_id, needs in needs_by_id.items()
    }
    for load in clusters:
        for needs_id, needs in (needs_by_id if load.is_synced else without_copies).items():
            if missing_dependency := first_missing(needs, by_shard[load.terms.name]):
                load.missing_dependencies[needs_id] = missing_dependency
