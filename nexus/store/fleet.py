"""The shards as every process sees them: their terms, their health and their load."""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.admission.capacity import ShardLoad, ShardTerms
from nexus.runs.stages import HOLDING_CAPACITY, NOT_STARTED, WITH_LIVE_JOB
from nexus.store.database import Transaction
from nexus.store.schema import attempts, runs, shards

NOT_YET_HEARD_FROM = "it has not answered yet"

_child = runs.alias("child")
_on_shard = attempts.c.shard == shards.c.name

_LOADS = (
    sa.select(shards, attempts.c.shape, sa.func.count(attempts.c.shape).label("held"))
    .join_from(
        shards,
        attempts,
        _on_shard
        & attempts.c.state.in_(HOLDING_CAPACITY)
        & (shards.c.is_local | attempts.c.state.in_(NOT_STARTED)),
        isouter=True,
    )
    .group_by(*shards.c, attempts.c.shape)
    .order_by(shards.c.name)
)
_LENDERS = (
    sa.select(sa.func.count())
    .select_from(attempts.join(runs))
    .where(attempts.c.shard == sa.bindparam("shard"), attempts.c.state.in_(WITH_LIVE_JOB))
    .where(
        sa.exists().where(_child.c.parent_id == runs.c.id, _child.c.finished_at.is_(None))
        | sa.exists().where(_child.c.spawned_by == runs.c.id, _child.c.finished_at.is_(None))
    )
)


def replace(tx: Transaction, fleet: Sequence[ShardTerms]) -> None:
    tx.execute(shards.delete())
    for terms in fleet:
        tx.execute(
            shards.insert().values(
                name=terms.name,
                capacity=terms.limit,
                is_local=terms.is_local,
                takes_every_run=terms.takes_every_run,
                problem=NOT_YET_HEARD_FROM,
            )
        )


def set_problem(tx: Transaction, shard: str, problem: str | None) -> None:
    tx.execute(shards.update().where(shards.c.name == shard).values(problem=problem))


def loads(tx: Transaction) -> list[ShardLoad]:
    by_name: dict[str, ShardLoad] = {}
    for row in tx.execute(_LOADS).all():
        terms = ShardTerms(row.name, row.capacity, row.is_local, row.takes_every_run)
        load = by_name.setdefault(row.name, ShardLoad(terms, row.problem))
        if row.held:
            load.held[row.shape] = row.held
    for name, load in by_name.items():
        if load.terms.is_local and load.held:
            load.lent = tx.execute(_LENDERS, {"shard": name}).scalar_one()
    return list(by_name.values())
