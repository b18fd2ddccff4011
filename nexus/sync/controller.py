"""Decides what each namespace of one shard is to have a copy of, and records how the copies stand."""

import threading
from collections import defaultdict
from collections.abc import Collection, Mapping

import structlog

from nexus.kube.object_cache import View
from nexus.runtime.context import Context, Controller, Pause, SyncSource
from nexus.runtime.readiness import needs_of_lanes
from nexus.shards.protocol import Shard
from nexus.store.queries import waiting
from nexus.store.queries.fleet import bindings, namespaces, queues, sync_statuses
from nexus.store.queries.fleet import shards as shard_queries
from nexus.sync.copier import Copier, cautious
from nexus.sync.rules.destinations import wanted_on
from nexus.sync.rules.statuses import SyncStatus, changes_between
from nexus.templates.needs import NAMESPACE, in_namespace, kind_and_name, split_namespace

log = structlog.get_logger()

LOOK_SECONDS = 2  # Polling finds what no watch shows: the needs of runs whose template has changed since.
BREATH_SECONDS = 0.05  # This pause lets a burst of changes make one pass.


class Sync:
    def __init__(self, context: Context, source_cluster: SyncSource, shard: Shard) -> None:
        self._context = context
        self._source_cluster = source_cluster
        self._shard = shard
        self._name = shard.terms.name
        self._news = threading.Event()
        self._news.set()
        self._last_seen: object = None
        self._recorded: dict[str, SyncStatus] = {}
        self._copiers: dict[str | None, Copier] = {}

    def step(self) -> Pause:
        """Wait for a change in either cluster, and act on it."""
        self._news.wait(LOOK_SECONDS)
        self._news.clear()
        source, database = (
            cautious(self._source_cluster.object_cache.view(self._news)),
            self._context.database,
        )
        # Two shards that are one cluster have one set of copies. Each would otherwise delete what only the
        # other wants.
        names = {self._name, *database.read(bindings.aliases_of, self._name)}
        removed, tenants = database.read(shard_queries.removed), database.read(queues.tenants)
        in_service = names - removed.keys()
        of_runs = self._needs_of_runs(in_service, names)
        revisions = [source.revision, *(copier.view().revision for copier in self._copiers.values())]
        seen = (revisions, of_runs, tenants, in_service, removed.get(self._name))
        if seen != self._last_seen or any(copier.is_due for copier in self._copiers.values()):
            self._last_seen = None
            left_over = self._copy(source, of_runs | wanted_on(in_service, source.digests, tenants))
            if self._name in removed:
                self._context.write(shard_queries.note_removal, self._name, left_over)
            self._last_seen = seen
        return BREATH_SECONDS

    def _copy(self, source: View, items: set[str]) -> str | None:
        """Return why the shard may still have copies that are not wanted, if it may."""
        wanted: dict[str | None, set[str]] = defaultdict(set, {None: set()})
        for item, namespace in map(split_namespace, items):
            if kind_and_name(item)[0] != NAMESPACE:
                wanted[namespace].add(item)
        # A namespace is recorded before it gets a copy, so that it is emptied even if its queue goes while
        # no worker runs.
        known = self._context.database.read(namespaces.with_copies, self._name)
        if new := set(filter(None, wanted)) - known:
            self._context.write(namespaces.note_copies, self._name, new, ())
        statuses: dict[str, SyncStatus] = {}
        problems, emptied = [], []
        for namespace in [*wanted, *(known - wanted.keys())]:
            copier = self._copier(namespace)
            found = copier.bring_up_to_date(source, target := copier.view(), wanted[namespace])
            statuses |= {in_namespace(item, namespace): status for item, status in found.items()}
            problem = copier.why_not_empty(source, target, wanted[namespace])
            if namespace and not wanted[namespace] and (not problem or _is_closed_to_us(target)):
                emptied.append(namespace)
                if problem:
                    log.warning("copies_may_remain", shard=self._name, namespace=namespace, reason=problem)
            elif problem:
                problems.append(problem)
        if emptied:
            self._context.write(namespaces.note_copies, self._name, (), emptied)
        self._record(statuses)
        return next(iter(problems), None)

    def _copier(self, namespace: str | None) -> Copier:
        if namespace not in self._copiers:
            object_cache = self._shard.within(namespace).object_cache
            assert object_cache
            self._copiers[namespace] = Copier(self._source_cluster, self._name, object_cache, self._news)
        return self._copiers[namespace]

    def _needs_of_runs(self, in_service: Collection[str], names: Collection[str]) -> set[str]:
        """Collect the items that runs need.

        Waiting runs are read first, so that a run which leaves its lane meanwhile is not missed.
        """
        context = self._context
        lanes = [
            lane
            for lane in context.database.read(waiting.lanes)
            if any(not lane.shards or name in lane.shards for name in in_service)
        ]
        needs = list(needs_of_lanes(context, lanes).values())
        for name in names:
            in_use = context.database.read(sync_statuses.configurations_in_use, name)
            needs += (context.configuration(each).needs for each in in_use if context.is_readable(each, ""))
        return {item for each in needs for item in each}

    def _record(self, current: Mapping[str, SyncStatus]) -> None:
        if not (changes := changes_between(self._recorded, current)):
            return
        self._context.write(sync_statuses.record, self._name, changes)
        self._recorded = dict(current)
        problems = {each.problem: item for item, each in changes.items() if each and each.problem}
        for problem, item in problems.items():
            log.warning("not_synced", shard=self._name, item=item, reason=problem)
        self._context.notifier.notify(Controller.SCHEDULE)
        self._context.notifier.notify(Controller.STATUS)


def _is_closed_to_us(target: View) -> bool:
    """A namespace that was deleted took our rights with it, and so can never be seen to be empty."""
    return bool(target.outages) and all("forbidden" in why for why in target.outages.values())
