"""Pools: open and close them, and add, dismiss and forget their runners."""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa
from msgspec import structs

from nexus.admission.pools import Pool
from nexus.runs import pooled_outcomes
from nexus.runs.outcomes import Outcome
from nexus.store.bulk import insert_new
from nexus.store.database import Transaction
from nexus.store.queries.pools import lock_runners
from nexus.store.schema import pools, runners, runs
from nexus.store.transitions.accept import NewRun, keep_configurations, store_all
from nexus.store.transitions.attempts.stop import stop
from nexus.store.transitions.delete import delete_runs
from nexus.store.transitions.finish import finish
from nexus.templates.configuration import Configuration

_CHANGE_POOL = pools.update().where(pools.c.id == sa.bindparam("pool"))
_CHANGE_RUNNER = runners.update().where(runners.c.id == sa.bindparam("runner"))


def open_pool(tx: Transaction, pool: Pool) -> None:
    row = structs.asdict(pool) | {"lane": pool.lane.key}
    tx.execute(tx.upsert(pools).values(row).on_conflict_do_nothing())


def close_pool(tx: Transaction, pool_id: str) -> None:
    tx.execute(pools.delete().where(pools.c.id == pool_id, ~sa.exists().where(runners.c.pool_id == pool_id)))


def change_pool(tx: Transaction, pool_id: str, /, **values: object) -> None:
    tx.execute(_CHANGE_POOL, {"pool": pool_id, **values})


def change_runner(tx: Transaction, runner_id: str, /, **values: object) -> None:
    tx.execute(_CHANGE_RUNNER, {"runner": runner_id, **values})


def ask_for_stack(tx: Transaction, runner_id: str, run_id: str) -> None:
    change_runner(tx, runner_id, stack_of=run_id, stack=None)
    tx.effects.to_wake.add(runner_id)


def add_runners(tx: Transaction, new: Sequence[NewRun], of_runs: Configuration) -> None:
    keep_configurations(tx, [of_runs])  # A pool that is kept warm may outlive all of its runs.
    store_all(tx, new)
    insert_new(tx, runners, ("id", "pool_id"), [(run.id, run.runner_of) for run in new])


def reprioritise(tx: Transaction, runner_ids: Collection[str], priority: int) -> None:
    tx.execute(runs.update().where(runs.c.id.in_(runner_ids)).values(rank=-priority))


def dismiss(tx: Transaction, reasons: Mapping[str, str]) -> None:
    """Have runners exit after their current runs. One that has never called holds none, and is stopped."""
    stopped, never_placed = {}, []
    for runner in lock_runners(tx, reasons):
        if runner.dismissal or runner.run.stage.is_final:
            continue
        change_runner(tx, runner.id, dismissal=reasons[runner.id], dismissed_at=tx.now)
        tx.effects.to_wake.add(runner.id)
        if runner.heard_at is None:
            stopped[runner.id] = pooled_outcomes.runner_stopped(reasons[runner.id])
            never_placed += [] if runner.run.attempt else [runner.id]
    finish(tx, stopped)
    if never_placed:  # They did nothing that anyone could want to look up.
        forget(tx, never_placed)
        delete_runs(tx, never_placed)


def kill(tx: Transaction, runner_id: str, outcome: Outcome) -> None:
    """Delete a runner's Job. What it holds stays leased until its process is known to have ended."""
    lock_runners(tx, [runner_id])
    finish(tx, {runner_id: outcome})
    stop(tx, [runner_id])


def stop_all(tx: Transaction, why: str) -> None:
    runner_ids = tx.execute(sa.select(runners.c.id)).scalars().all()
    finish(tx, dict.fromkeys(runner_ids, pooled_outcomes.runner_stopped(why)))


def forget(tx: Transaction, runner_ids: Collection[str]) -> None:
    tx.execute(runners.delete().where(runners.c.id.in_(runner_ids)))
