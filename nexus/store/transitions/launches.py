"""An attempt from its assignment to its recorded Job: claims, and how they are settled."""

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.records import AttemptId, Run
from nexus.runs.stages import WITH_LIVE_JOB, AttemptState, Stage
from nexus.store.database import Transaction, unindexed
from nexus.store.queries import history
from nexus.store.queries import runs as run_queries
from nexus.store.schema import attempts, runs
from nexus.store.transitions.attempts import IS_ATTEMPT, key_of
from nexus.templates.job import OwnerJob

_ASSIGNED = attempts.c.state == AttemptState.ASSIGNED
_DUE = (
    sa.select(runs.c.id, attempts.c.run_seq, attempts.c.number, attempts.c.claims)
    .join_from(attempts, runs)
    .where(_ASSIGNED, attempts.c.shard == sa.bindparam("shard"), attempts.c.due_at <= sa.bindparam("now"))
    .where(attempts.c.claimed_by.is_(None))
    .order_by(attempts.c.due_at, runs.c.rank, attempts.c.run_seq)
    .limit(sa.bindparam("limit"))
    .with_for_update(of=attempts, skip_locked=True)
)
_CHANGE_ASSIGNED = attempts.update().where(IS_ATTEMPT, _ASSIGNED)
_MARK_RUNNING = (
    runs.update()
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
    .where(unindexed(runs.c.stage) == Stage.BUFFERED)
    .values(stage=Stage.RUNNING, modified_at=sa.bindparam("now"))
)


class Claim(Struct, frozen=True):
    run: Run
    attempt: AttemptId
    count: int  # How often the attempt has been claimed. A later claim voids this one.
    expires_at: float
    owner: OwnerJob | None


def claim(tx: Transaction, shard: str, holder: str, limit: int, seconds: float) -> list[Claim]:
    due = tx.execute(_DUE, {"shard": shard, "now": tx.now, "limit": limit}).all()
    if not due:
        return []
    expires_at = tx.now + seconds
    taken = {"claimed_by": holder, "due_at": expires_at}
    tx.execute(
        _CHANGE_ASSIGNED,
        [{**key_of(AttemptId(row.id, row.number)), **taken, "claims": row.claims + 1} for row in due],
    )
    by_id = run_queries.get_many(tx, [row.id for row in due])
    owners = _live_jobs(tx, shard, {run.parent.run_id for run in by_id.values() if run.parent})
    claims = []
    for row in due:
        run = by_id[row.id]
        owner = owners.get(run.parent.run_id) if run.parent else None
        claims.append(Claim(run, AttemptId(row.id, row.number), row.claims + 1, expires_at, owner))
    return claims


def record_jobs(tx: Transaction, uids: dict[AttemptId, str]) -> None:
    """The caller has locked these attempts and seen that they are ASSIGNED."""
    if not uids:
        return
    created = {
        "state": AttemptState.PENDING,
        "launched_at": tx.now,
        "claimed_by": None,
        "due_at": None,
        "note": None,
        "needs_log": True,
    }
    tx.execute(
        _CHANGE_ASSIGNED, [{**key_of(attempt), **created, "job_uid": uid} for attempt, uid in uids.items()]
    )
    run_ids = [attempt.run_id for attempt in uids]
    tx.execute(_MARK_RUNNING, {"ids": run_ids, "now": tx.now})
    history.append(tx, run_ids, "Its Job was created.", unless_finished=True)


def release(tx: Transaction, attempt: AttemptId, note: str, retry_in: float) -> None:
    tx.execute(
        _CHANGE_ASSIGNED, {**key_of(attempt), "claimed_by": None, "note": note, "due_at": tx.now + retry_in}
    )


def void_claims(tx: Transaction, all_on_shard: str | None = None) -> set[str]:
    """Free the claims that have expired, or else all on one shard. Return the shards concerned."""
    lapsed = attempts.c.shard == all_on_shard if all_on_shard else attempts.c.due_at <= tx.now
    void = attempts.update().where(_ASSIGNED, attempts.c.claimed_by.is_not(None), lapsed)
    rows = tx.execute(
        void.values(claimed_by=None, due_at=tx.now).returning(attempts.c.run_seq, attempts.c.shard)
    )
    shard_by_seq = {row.run_seq: row.shard for row in rows}
    if shard_by_seq:
        run_ids = tx.execute(sa.select(runs.c.id).where(runs.c.seq.in_(shard_by_seq))).scalars().all()
        history.append(
            tx, run_ids, "Its launch was taken over from a worker that died or stalled.", unless_finished=True
        )
    return set(shard_by_seq.values())


def _live_jobs(tx: Transaction, shard: str, run_ids: set[str]) -> dict[str, OwnerJob]:
    if not run_ids:
        return {}
    # The lock keeps a parent's Job from being removed until this claim is visible to its remover.
    query = (
        sa.select(runs.c.id, attempts.c.number, attempts.c.job_uid)
        .join_from(attempts, runs)
        .where(runs.c.id.in_(run_ids), attempts.c.shard == shard)
        .where(unindexed(attempts.c.state).in_(WITH_LIVE_JOB))
        .with_for_update(read=True, of=attempts)
    )
    return {
        row.id: OwnerJob(AttemptId(row.id, row.number).job_name, row.job_uid) for row in tx.execute(query)
    }
