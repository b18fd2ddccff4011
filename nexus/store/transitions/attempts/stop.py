"""Stop: have the Jobs of live attempts deleted. An attempt holds its capacity until that is done.

An attempt on a runner has no Job. It stays LEASED, and its runner is told to stop it.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.runs.stages import UNDER_WAY, AttemptState, Propagation
from nexus.store.database import Transaction, in_chunks, unindexed
from nexus.store.schema import attempts, runs

_SEQS = sa.select(runs.c.seq).where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
_STOP = (
    attempts.update()
    .where(attempts.c.run_seq.in_(_SEQS), unindexed(attempts.c.state).in_(UNDER_WAY))
    .values(state=sa.case((attempts.c.runner_id.is_(None), AttemptState.STOPPING), else_=attempts.c.state))
    .returning(attempts.c.shard, attempts.c.runner_id)
)


def stop(tx: Transaction, run_ids: Sequence[str], propagation: Propagation = Propagation.BACKGROUND) -> None:
    values = {"propagation": propagation, "due_at": tx.now, "kept_until": tx.now}
    for chunk in in_chunks(run_ids):
        for shard, runner_id in tx.execute(_STOP, {"ids": chunk, **values}):
            if runner_id:
                tx.effects.to_wake.add(runner_id)
            else:
                tx.effects.shards_to_clean_up.add(shard)
