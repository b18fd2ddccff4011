"""Reports the pools and their runners."""

from msgspec import Struct

from nexus.access.rights import Caller, Role
from nexus.admission.pools import Pool, Runner
from nexus.runtime.context import Context
from nexus.store.database import Transaction
from nexus.store.queries import pools, waiting
from nexus.store.queries.work import job_results
from nexus.templates.models import Runners


class PoolStatus(Struct, frozen=True):
    pool: Pool
    waiting: int
    runners: list[Runner]
    problem: str | None


def visible_pools(context: Context, reader: Caller) -> list[tuple[PoolStatus, Runners]]:
    """Return the pools whose runs the reader may read, each with its template's settings."""
    return [
        (status, limits)
        for status in context.database.read(statuses)
        for pool in [status.pool]
        if reader.holds(Role.VIEWER, pool.algorithm, pool.lane.queue)
        and context.is_readable(pool.configuration_id, pool.lane.queue)
        and (limits := context.configuration(pool.configuration_id).spec.dispatch.pool)
    ]


def statuses(tx: Transaction) -> list[PoolStatus]:
    """A pool that the dispatcher has not opened yet is known by its waiting runs."""
    known = pools.all_pools(tx)
    unopened = (
        pools.new_pool(tx, lane) for lane in waiting.lanes(tx) if lane.pool and lane.pool not in known
    )
    found = {
        pool.id: PoolStatus(
            pool,
            pools.count_waiting(tx, pool.lane),
            [],
            pool.failure and job_results.decode(pool.failure).cause,
        )
        for pool in (*known.values(), *filter(None, unopened))
    }
    for runner in pools.runners_of(tx) if known else ():
        if runner.pool_id in found:
            found[runner.pool_id].runners.append(runner)
    return sorted(found.values(), key=lambda each: (each.pool.algorithm, each.pool.created_at))
