"""The queue: reading the heads of its lanes, and turning waiting runs into attempts."""

import sys
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from nexus.access.rights import Caller
from nexus.admission.assigner import Assignment, Explanation
from nexus.admission.lanes import Lane, Waiting, parse_lane
from nexus.metrics import Step
from nexus.runs.records import AttemptId, Run
from nexus.runs.stages import AttemptState
from nexus.store.database import Transaction
from nexus.store.queries import history
from nexus.store.queries.runs import is_visible_to
from nexus.store.schema import attempts, runs
from nexus.store.transitions import telemetry
from nexus.store.transitions.attempts import IS_ATTEMPT, key_of
from nexus.store.transitions.placed import PARENT_SHARD

MAX_POSITION = 100_000
MAX_RECENT_STARTS = 200
MAX_SAMPLED = 1000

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
    sa.select(runs.c.seq, runs.c.rank, runs.c.received_at, runs.c.configuration_id)
    .where(runs.c.lane == sa.bindparam("key"))
    .order_by(runs.c.rank, runs.c.seq)
    .limit(sa.bindparam("count"))
)
_PLACE = sa.tuple_(runs.c.rank, runs.c.seq)
_GIVEN_PLACE = sa.tuple_(sa.bindparam("rank", type_=sa.Integer), sa.bindparam("seq", type_=sa.BigInteger))
_FIRST_PAGE = _HEAD.add_columns(PARENT_SHARD.label("parent_shard"))
_NEXT_PAGE = _FIRST_PAGE.where(_PLACE > _GIVEN_PLACE)
_keys = sa.func.unnest(sa.bindparam("keys", type_=sa.ARRAY(sa.Text))).table_valued("key").render_derived()
_of_key = (
    sa.select(*_FIRST_PAGE.selected_columns)
    .where(runs.c.lane == _keys.c.key)
    .order_by(runs.c.rank, runs.c.seq)
    .limit(sa.bindparam("count"))
    .lateral()
)
_FIRST_PAGES = (
    sa.select(_keys.c.key, _of_key).join_from(_keys, _of_key, sa.true()).order_by(*_of_key.c["rank", "seq"])
)
_AHEAD = _HEAD.with_only_columns(runs.c.seq).where(_PLACE < _GIVEN_PLACE)
_LOCK_CONFIGURATIONS = (
    sa.select(runs.c.seq, runs.c.configuration_id)
    .where(runs.c.seq.in_(sa.bindparam("seqs", expanding=True)))
    .order_by(runs.c.seq)
    .with_for_update(key_share=True)
)
_LEAVE_LANE = (
    runs.update()
    .where(runs.c.seq.in_(sa.bindparam("seqs", expanding=True)), runs.c.lane.is_not(None))
    .values(lane=None, attempt=sa.func.coalesce(runs.c.attempt, 0) + 1, modified_at=sa.bindparam("now"))
    .returning(runs.c.seq, runs.c.id, runs.c.attempt, runs.c.received_at)
)
_OPEN = attempts.insert().values(state=AttemptState.ASSIGNED)


class Entry(Struct, frozen=True):
    seq: int
    rank: int
    received_at: float
    configuration_id: str
    parent_shard: str | None


class Backlog(Struct, frozen=True):
    runs: int
    since: float


def lanes(tx: Transaction) -> list[Lane]:
    return [parse_lane(key) for key in tx.execute(_LANES).scalars()]


def first_pages(tx: Transaction, of_lanes: Sequence[Lane], count: int) -> dict[Lane, list[Entry]]:
    pages: dict[str, list[Entry]] = {lane.key: [] for lane in of_lanes}
    if tx.is_postgresql:  # A round trip for each lane would be most of a round.
        for key, *entry in tx.execute(_FIRST_PAGES, {"keys": list(pages), "count": count}):
            pages[key].append(Entry(*entry))
    else:
        for key, page in pages.items():
            page += [Entry(*row) for row in tx.execute(_FIRST_PAGE, {"key": key, "count": count})]
    return {lane: pages[lane.key] for lane in of_lanes}


def next_page(tx: Transaction, lane: Lane, count: int, after: Waiting) -> list[Entry]:
    place = {"key": lane.key, "count": count, "rank": -after.priority, "seq": after.seq}
    return [Entry(*row) for row in tx.execute(_NEXT_PAGE, place)]


def position(tx: Transaction, run: Run, reader: Caller | None = None) -> int:
    """In its queue from 1, or among the runs there that the reader may read. It stops past `MAX_POSITION`."""
    counted = _AHEAD.where(is_visible_to(reader, is_narrowed=True)) if reader else _AHEAD
    query = sa.select(sa.func.count()).select_from(counted.subquery())
    ahead = 0
    for lane in lanes(tx):
        if lane.queue == run.queue:
            # Among runs of one priority the deeper go first.
            seq = run.seq if lane.depth == run.depth else sys.maxsize * (lane.depth > run.depth)
            place = {"key": lane.key, "rank": -run.priority, "seq": seq, "count": MAX_POSITION - ahead}
            ahead += tx.execute(query, place).scalar_one()
    return ahead + 1


def recent_starts(tx: Transaction, queue: str) -> list[tuple[float, float]]:
    """When each arrived and when it left the queue, the latest first."""
    query = (
        sa.select(runs.c.received_at, attempts.c.assigned_at)
        .join_from(attempts, runs)
        .where(attempts.c.queue == queue, attempts.c.assigned_at.is_not(None), attempts.c.number == 1)
    )
    rows = tx.execute(query.order_by(attempts.c.assigned_at.desc()).limit(MAX_RECENT_STARTS))
    return [(received_at, assigned_at) for received_at, assigned_at in rows]


def explanation(tx: Transaction, attempt: AttemptId) -> Explanation | None:
    stored = tx.execute(sa.select(attempts.c.placement).where(IS_ATTEMPT), key_of(attempt)).scalar()
    return msgspec.json.decode(stored, type=Explanation) if stored else None


def first_configuration_ids(tx: Transaction, lane: Lane) -> set[str]:
    first = _HEAD.with_only_columns(runs.c.configuration_id)
    return set(tx.execute(first, {"key": lane.key, "count": MAX_SAMPLED}).scalars())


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
    """A run is skipped if it no longer waits, or has been given another size since it was read."""
    by_seq = {assignment.run_seq: assignment for assignment in assignments}
    rows, ids_by_note = [], defaultdict(list)
    stored = tx.execute(_LOCK_CONFIGURATIONS, {"seqs": list(by_seq)})
    unchanged = [seq for seq, configuration_id in stored if configuration_id == by_seq[seq].configuration_id]
    leaving = tx.execute(_LEAVE_LANE, {"seqs": unchanged, "now": tx.now}).all()
    telemetry.passed(tx, Step.QUEUE, [row.received_at for row in leaving if row.attempt == 1])
    for seq, run_id, number, _ in leaving:
        rows.append(_attempt_row(by_seq[seq], number) | {"due_at": tx.now, "assigned_at": tx.now})
        how = ", on ordinary resources since its tier has no room" * by_seq[seq].constraints.has_fallen_back
        ids_by_note[f"Assigned to shard {by_seq[seq].shard}{how}."].append(run_id)
    if rows:
        tx.execute(_OPEN, rows)
    for note, run_ids in ids_by_note.items():
        history.append(tx, run_ids, note)


def _attempt_row(assignment: Assignment, number: int) -> dict[str, object]:
    return {
        "run_seq": assignment.run_seq,
        "number": number,
        "shard": assignment.shard,
        "shape": assignment.shape,
        "queue": assignment.queue,
        "requests": msgspec.json.encode(assignment.requests, order="sorted").decode(),
        "node": assignment.node,
        "constraints": assignment.constraints,
        "placement": msgspec.json.encode(assignment.explanation).decode(),
    }
