"""Why a stored run cannot be deleted yet."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import sqlalchemy as sa

from nexus.runs.records import SWEEP_PREFIX
from nexus.runs.stages import AttemptState
from nexus.store.database import Transaction
from nexus.store.schema import attempts, deliveries, dependencies, runners, runs, shards

_other = runs.alias("other")
# Each link has the id of a run that is needed, the id of a run that needs it, and what the second is to the
# first.
_LINKS = (
    # A cancel of an ancestor reaches the child through its parent.
    (_other.c.parent_id, _other.c.id, "is its child"),
    (_other.c.spawned_by, _other.c.id, "was submitted by it"),
    (_other.c.memo_of, _other.c.id, "reuses its result"),
    # A retry of the dependent run would need the upstream run too.
    (dependencies.c.upstream_id, dependencies.c.run_id, "comes after it"),
)
_COMES_AFTER_SWEEP = dependencies.c.upstream_id == sa.literal(SWEEP_PREFIX) + runs.c.sweep_id
# Without the record we could no longer prove that the Job is ours to delete.
HAS_JOB = sa.exists().where(
    attempts.c.run_seq == runs.c.seq,
    attempts.c.state != AttemptState.REMOVED,
    attempts.c.shard.in_(sa.select(shards.c.name)),
) | sa.exists().where(runners.c.id == runs.c.id)
_OWES_WEBHOOK = sa.exists().where(deliveries.c.id == runs.c.id)
IS_BUSY = HAS_JOB | _OWES_WEBHOOK


def is_needed(counts: Callable[[sa.ColumnElement[str]], sa.ColumnElement[bool]]) -> sa.ColumnElement[bool]:
    """Return a condition for whether a row of `runs` is needed by another run.

    `counts` is given that other run's id.
    """
    links = (sa.exists().where(needed == runs.c.id, counts(by)) for needed, by, _ in _LINKS)
    return sa.or_(*links, sa.exists().where(_COMES_AFTER_SWEEP, counts(dependencies.c.run_id)))


def obstacles(tx: Transaction, run_ids: Sequence[str]) -> dict[str, str]:
    """Return the reason for each of these runs that must stay even if all the others are deleted together."""
    found = {}
    own = sa.select(runs.c.id, runs.c.stage, runs.c.finished_at, HAS_JOB, _OWES_WEBHOOK)
    for run_id, stage, finished_at, has_job, owes_webhook in tx.execute(own.where(runs.c.id.in_(run_ids))):
        if finished_at is None:
            found[run_id] = f"Run {run_id} is still {stage}. Cancel it first."
        elif has_job:
            found[run_id] = f"The Job of run {run_id} has yet to be removed from its shard."
        elif owes_webhook:
            found[run_id] = f"The webhook of run {run_id} has yet to be delivered."
    after_sweep = sa.select(dependencies.c.run_id).where(_COMES_AFTER_SWEEP).limit(1).scalar_subquery()
    for run_id, other in tx.execute(sa.select(runs.c.id, after_sweep).where(runs.c.id.in_(run_ids))):
        if other:
            found.setdefault(run_id, _needed_by(run_id, other, "comes after its sweep"))
    needs: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for needed, by, relation in _LINKS:
        from_outside = sa.select(needed, sa.func.min(by)).where(needed.in_(run_ids), by.not_in(run_ids))
        for run_id, other in tx.execute(from_outside.group_by(needed)):
            found.setdefault(run_id, _needed_by(run_id, other, relation))
        for run_id, other in tx.execute(sa.select(needed, by).where(by.in_(run_ids), needed.is_not(None))):
            needs[other].append((run_id, relation))
    staying, among = list(found), set(run_ids)
    while staying:
        for run_id, relation in needs[other := staying.pop()]:
            if run_id in among and run_id not in found:
                found[run_id] = _needed_by(run_id, other, relation)
                staying.append(run_id)
    return found


def _needed_by(run_id: str, other: str, relation: str) -> str:
    return f"Run {run_id} is needed by run {other}, which {relation}. Delete that one first."
