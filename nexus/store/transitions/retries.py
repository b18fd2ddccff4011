"""Storing runs that take the place of earlier ones."""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.errors import BatchRefused
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries import dependencies, history
from nexus.store.schema import runs
from nexus.store.transitions.submissions import NewRun, store_each


def latest_upstreams(tx: Transaction, run_ids: Sequence[str]) -> dict[str, list[str]]:
    """What each of them came after, with the latest retry in place of any that has one."""
    upstreams = {run_id: dependencies.upstreams_of(tx, run_id) for run_id in run_ids}
    latest = {each: each for listed in upstreams.values() for each in listed}
    query = sa.select(runs.c.id, runs.c.retried_by).where(runs.c.retried_by.is_not(None))
    while later := {
        row.id: row.retried_by
        for chunk in in_chunks(list(latest.values()))
        for row in tx.execute(query.where(runs.c.id.in_(chunk)))
    }:
        latest = {first: later.get(last, last) for first, last in latest.items()}
    return {run_id: [latest[each] for each in listed] for run_id, listed in upstreams.items()}


def store(tx: Transaction, retries: Sequence[NewRun]) -> list[str]:
    """Return the id of each earlier run's retry, which is another's if that came first."""
    query = sa.select(runs.c.id, runs.c.retried_by).order_by(runs.c.seq).with_for_update(key_share=True)
    successors = {
        row.id: row.retried_by
        for chunk in in_chunks([run.retry_of for run in retries])
        for row in tx.execute(query.where(runs.c.id.in_(chunk)))
    }
    if fresh := [run for run in retries if not successors.get(run.retry_of)]:
        # First, since a sweep's row has room for one run only.
        links = [{"earlier": run.retry_of, "retried_by": run.id} for run in fresh]
        tx.execute(runs.update().where(runs.c.id == sa.bindparam("earlier")), links)
        history.append_each(tx, {str(run.retry_of): f"It was retried as run {run.id}." for run in fresh})
        answers = store_each(tx, fresh, [run.configuration for run in fresh])
        if faults := {
            index: str(answer) for index, answer in enumerate(answers) if not isinstance(answer, str)
        }:
            raise BatchRefused(faults)
    return [successors.get(run.retry_of) or run.id for run in retries]
