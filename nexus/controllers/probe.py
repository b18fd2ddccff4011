"""Probe: ask a cluster now and then whether it would create a Job, so that it shows before a run meets it."""

import structlog

from nexus.runtime.context import Context, Controller, Pause
from nexus.runtime.readiness import needs_of_lanes
from nexus.shards.protocol import Shard
from nexus.store.queries import waiting
from nexus.store.queries.fleet import namespaces, sync_statuses
from nexus.store.queries.fleet import shards as shard_queries
from nexus.sync.rules.statuses import State, SyncStatus, changes_between
from nexus.templates.needs import NAMESPACE, item_of, kind_and_name

log = structlog.get_logger()

PROBE_SECONDS = 10


class Prober:
    def __init__(self, context: Context, shard: Shard) -> None:
        self._context = context
        self._shard = shard
        self._refusal: str | None = None
        self._namespaces: dict[str, SyncStatus] = {}

    def step(self) -> Pause:
        refusal, name = self._shard.refusal(), self._shard.terms.name
        if refusal != self._refusal:
            self._context.write(shard_queries.set_refusal, name, refusal)
            if refusal:
                log.warning("shard_refuses_jobs", shard=name, reason=refusal)
            else:
                log.info("shard_accepts_jobs", shard=name)
            self._refusal = refusal
            self._context.notifier.notify(Controller.SCHEDULE)
        self._probe_namespaces()
        return PROBE_SECONDS

    def _probe_namespaces(self) -> None:
        """Record which of the queues' namespaces take Jobs. The runs of any other go elsewhere, or wait."""
        context, shard = self._context, self._shard.terms.name
        lanes = [
            lane for lane in context.database.read(waiting.lanes) if not lane.shards or shard in lane.shards
        ]
        needed = (kind_and_name(item) for needs in needs_of_lanes(context, lanes).values() for item in needs)
        names = context.database.read(namespaces.of_shard, shard)
        names |= {name for kind, name in needed if kind == NAMESPACE}
        # All of them are watched from here on, even if a probe below takes long.
        by_item = {item_of(NAMESPACE, name): self._shard.within(name) for name in sorted(names)}
        refusals = {item: jobs.refusal() for item, jobs in by_item.items()}
        found = {
            item: SyncStatus(State.FAILING if why else State.OWN, None, why) for item, why in refusals.items()
        }
        if changes := changes_between(self._namespaces, found):
            context.write(sync_statuses.record, shard, changes)
            self._namespaces = found
            for item in changes.keys() & {item for item, why in refusals.items() if why}:
                log.warning("namespace_refuses_jobs", shard=shard, item=item, reason=refusals[item])
            context.notifier.notify(Controller.SCHEDULE)
