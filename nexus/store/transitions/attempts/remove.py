"""Remove: record that attempts' Jobs have been deleted from their shards, or when to try that next."""

from collections.abc import Collection, Mapping, Sequence

import sqlalchemy as sa

from nexus.runs.records import AttemptId
from nexus.runs.stages import AWAITING_REMOVAL, AttemptState
from nexus.store.database import Transaction, unindexed
from nexus.store.queries.attempts import IS_ATTEMPT, is_in, key_of
from nexus.store.schema import attempts, runs

_CHANGE = attempts.update().where(IS_ATTEMPT, is_in(AWAITING_REMOVAL))
_REMOVE = _CHANGE.values(
    state=AttemptState.REMOVED,
    due_at=None,
    ended_at=sa.func.coalesce(attempts.c.ended_at, sa.bindparam("now")),
)


def mark_removed(
    tx: Transaction, removed: Collection[AttemptId], retry_in: Mapping[AttemptId, float]
) -> None:
    if removed:
        tx.execute(_REMOVE, [key_of(attempt) | {"now": tx.now} for attempt in removed])
        tx.effects.may_admit_more = True
    if retry_in:
        tx.execute(
            _CHANGE, [key_of(attempt) | {"due_at": tx.now + wait} for attempt, wait in retry_in.items()]
        )


def hasten_removal(tx: Transaction, run_ids: Sequence[str]) -> None:
    """End the time for which these runs' ended Jobs are kept for inspection."""
    of_runs = attempts.c.run_seq.in_(sa.select(runs.c.seq).where(runs.c.id.in_(run_ids)))
    hasten = attempts.update().where(of_runs, unindexed(attempts.c.state) == AttemptState.ENDED)
    hastened = tx.execute(hasten.values(kept_until=tx.now, due_at=tx.now).returning(attempts.c.shard))
    tx.effects.shards_to_clean_up.update(hastened.scalars())
