"""The shards as every process sees them: their terms, their health and their load."""

from collections.abc import Sequence

import sqlalchemy as sa

from nexus.admission.capacity import ShardLoad, ShardTerms
from nexus.runs.stages import HOLDING_CAPACITY, NOT_STARTED, WITH_LIVE_JOB, AttemptState
from nexus.store.database import Transaction
from nexus.store.schema import attempts, runs, shards

NOT_YET_HEARD_FROM = "it has not answered yet"

_child = runs.alias("child")
_on_shard = attempts.c.shard == shards.c.name

_LOADS = (
    sa.select(
        shards,
        attempts.c.shape,
        sa.func.count(attempts.c.shape).label("held"),
        sa.func.max(attempts.c.note).filter(attempts.c.state == AttemptState.ASSIGNED).label("create_error"),
    )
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
_has_unfinished_children = sa.or_(
    *(
        sa.exists().where(link == runs.c.id, _child.c.finished_at.is_(None))
        for link in (_child.c.parent_id, _child.c.spawned_by)
    )
)
_PROCESSES = (
    sa.select(runs.c.id, runs.c.depth, runs.c.finished_at, _has_unfinished_children.label("lends"))
    .join_from(attempts, runs)
    .where(attempts.c.shard == sa.bindparam("shard"), attempts.c.state.in_(WITH_LIVE_JOB))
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
        load.create_error = load.create_error or row.create_error
        if row.held:
            load.held[row.shape] = row.held
    for name, load in by_name.items():
        if load.terms.is_local and load.held:
            processes = tx.execute(_PROCESSES, {"shard": name}).all()
            load.lenders = [process.depth for process in processes if process.lends]
            load.lingering = [process.id for process in processes if process.finished_at]
    return list(by_name.values())
