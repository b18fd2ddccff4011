"""Binds each shard to one cluster. In any other its Jobs would seem to be gone, and its runs would fail."""

import structlog

from nexus.errors import Unavailable
from nexus.kube.bound import JobUids
from nexus.kube.identity import Identity
from nexus.runtime.context import Context, Controller
from nexus.store.database import Database, Transaction
from nexus.store.queries.fleet import bindings
from nexus.store.queries.fleet.bindings import Bound
from nexus.store.queries.fleet.leases import LeaseLost

log = structlog.get_logger()

JOBS_LOOKED_FOR = 5

_REOPENING = "it has been bound to another cluster, and is being opened again"


class Binder:
    """Binds a shard for the holder of its lease. A shard without live runs may move to any cluster."""

    def __init__(self, context: Context, shard: str, rebinds: int) -> None:
        self._context = context
        self._shard = shard
        self._rebinds = rebinds
        self._has_accepted = False

    def __call__(self, found: Identity, job_uids: JobUids) -> str | None:
        context, shard = self._context, self._shard
        try:
            before = context.database.read(bindings.of_shard, shard)
            is_same = _is_same(context.database, shard, before, found, job_uids)
            is_settled = before == Bound(found, None, self._rebinds)
            after = before if is_settled else context.write(self._settle, found, is_same)
            if after != before:
                self._report(after, is_same)
        except (Unavailable, LeaseLost):
            return "the database cannot say which cluster it is bound to"
        if after.rebinds != self._rebinds:
            return _REOPENING
        if after.refused:
            return bindings.why_refused(shard)
        self._has_accepted = True
        return None

    def _settle(self, tx: Transaction, found: Identity, is_same: bool) -> Bound:
        bound = bindings.of_shard(tx, self._shard, lock=True)
        if bound.rebinds != self._rebinds:
            return bound
        if is_same:
            bound = Bound(found, None, bound.rebinds)
        elif bindings.has_live_runs(tx, self._shard):
            bound = Bound(bound.identity, found, bound.rebinds)
        else:  # Watches that have seen the old cluster must start afresh.
            bound = Bound(found, None, bound.rebinds + self._has_accepted)
        bindings.store(tx, self._shard, bound)
        return bound

    def _report(self, bound: Bound, is_same: bool) -> None:
        if bound.refused:
            log.error("shard_left_alone", shard=self._shard, reason=bindings.why_refused(self._shard))
        elif not is_same:
            log.warning("shard_rebound", shard=self._shard)
        if aliases := self._context.database.read(bindings.aliases_of, self._shard):
            log.warning("cluster_has_several_names", shards=[self._shard, *aliases])
        self._context.notifier.notify(Controller.SCHEDULE)


def refuse_other_clusters(database: Database, shard: str, found: Identity, job_uids: JobUids) -> str | None:
    """Check the binding for a command that holds no lease, and so may not bind the shard anew."""
    if _is_same(database, shard, database.read(bindings.of_shard, shard), found, job_uids):
        return None
    return "its kubeconfig leads to another cluster than the one that it is bound to"


def _is_same(database: Database, shard: str, bound: Bound, found: Identity, job_uids: JobUids) -> bool:
    """A cluster that has one of the shard's Jobs is the same, even if its marks were lost or replaced."""
    if bound.identity is None or bound.identity.matches(found):
        return True
    jobs = database.read(bindings.some_jobs, shard, JOBS_LOOKED_FOR)
    return any(job_uids(name) == uid for name, uid in jobs.items())
