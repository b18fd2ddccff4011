"""Stop: have the Jobs of live attempts deleted. An attempt holds its capacity until that is done."""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.runs.stages import LIVE, AttemptState, Propagation
from nexus.store.database import Transaction, in_chunks, unindexed
from nexus.store.schema import attempts, runs

_SEQS = sa.select(runs.c.seq).where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
_STOP = (
    attempts.update()
    .where(attempts.c.run_seq.in_(_SEQS), unindexed(attempts.c.state).in_(LIVE))
    .values(state=AttemptState.STOPPING)
    .returning(attempts.c.shard)
)


def stop(tx: Transaction, run_ids: Sequence[str], propagation: Propagation = Propagation.BACKGROUND) -> None:
    values = {"propagation": propagation, "due_at": tx.now, "kept_until": tx.now}
    for chunk in in_chunks(run_ids):
        tx.effects.shards_to_clean_up.update(tx.execute(_STOP, {"ids": chunk, **values}).scalars())
