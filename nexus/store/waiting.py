"""The queue: reading the heads of its lanes, and turning waiting runs into attempts."""

from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa
from msgspec import Struct

from nexus.admission.decide import Assignment
from nexus.admission.lanes import Lane, Waiting, parse_lane
from nexus.metrics import Step
from nexus.runs.stages import AttemptState
from nexus.store import history, milestones
from nexus.store.database import Transaction
from nexus.store.schema import attempts, runs

# Hops from each lane to the next along the index, where DISTINCT would read every waiting run.
_LANES = sa.text("""
    WITH RECURSIVE lanes (lane) AS (
        SELECT min(lane) FROM runs WHERE lane IS NOT NULL
        UNION ALL
        SELECT (SELECT min(lane) FROM runs WHERE lane > lanes.lane) FROM lanes WHERE lane IS NOT NULL
    )
    SELECT lane FROM lanes WHERE lane IS NOT NULL
""")
_HEAD = (
    sa.select(runs.c.seq, runs.c.rank)
    .where(runs.c.lane == sa.bindparam("key"))
    .order_by(runs.c.rank, runs.c.seq)
    .limit(sa.bindparam("count"))
)
_LEAVE_LANE = (
    runs.update()
    .where(runs.c.seq.in_(sa.bindparam("seqs", expanding=True)), runs.c.lane.is_not(None))
    .values(lane=None, attempt=sa.func.coalesce(runs.c.attempt, 0) + 1, modified_at=sa.bindparam("now"))
    .returning(runs.c.seq, runs.c.id, runs.c.attempt, runs.c.received_at)
)


class Backlog(Struct, frozen=True):
    runs: int
    since: float


def lanes(tx: Transaction) -> list[Lane]:
    return [parse_lane(key) for key in tx.execute(_LANES).scalars()]


def head(tx: Transaction, lane: Lane, count: int) -> list[Waiting]:
    return [Waiting(seq, -rank) for seq, rank in tx.execute(_HEAD, {"key": lane.key, "count": count})]


def any_configuration_id(tx: Transaction, lane: Lane) -> str | None:
    return tx.execute(
        _HEAD.with_only_columns(runs.c.configuration_id), {"key": lane.key, "count": 1}
    ).scalar()


def arrived_before(tx: Transaction, lane: Lane, moment: float, count: int) -> list[str]:
    """Of the first `count`, so that a long lane of recent runs is not read through."""
    first = tx.execute(
        _HEAD.with_only_columns(runs.c.id, runs.c.received_at), {"key": lane.key, "count": count}
    )
    return [row.id for row in first if row.received_at < moment]


def backlogs(tx: Transaction) -> dict[str, Backlog]:
    """By queue."""
    by_lane = (
        sa.select(runs.c.lane, sa.func.count().label("length"), sa.func.min(runs.c.seq).label("oldest"))
        .where(runs.c.lane.is_not(None))
        .group_by(runs.c.lane)
        .subquery()
    )
    query = sa.select(runs.c.queue, sa.func.sum(by_lane.c.length), sa.func.min(runs.c.received_at))
    query = query.join_from(by_lane, runs, runs.c.seq == by_lane.c.oldest).group_by(runs.c.queue)
    return {queue: Backlog(int(length), since) for queue, length, since in tx.execute(query)}


def open_attempts(tx: Transaction, assignments: Sequence[Assignment]) -> None:
    """A run that no longer waits is skipped."""
    by_seq = {assignment.run_seq: assignment for assignment in assignments}
    rows, ids_by_shard = [], defaultdict(list)
    leaving = tx.execute(_LEAVE_LANE, {"seqs": list(by_seq), "now": tx.now}).all()
    milestones.passed(tx, Step.QUEUE, [row.received_at for row in leaving])
    for seq, run_id, number, _ in leaving:
        shard, shape = by_seq[seq].shard, by_seq[seq].shape
        rows.append({"run_seq": seq, "number": number, "shard": shard, "shape": shape})
        ids_by_shard[shard].append(run_id)
    if rows:
        tx.execute(
            attempts.insert().values(state=AttemptState.ASSIGNED, due_at=tx.now, assigned_at=tx.now), rows
        )
    for shard, run_ids in ids_by_shard.items():
        history.append(tx, run_ids, f"Assigned to shard {shard}.")
