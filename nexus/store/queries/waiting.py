"""Reading the runs that wait in queues, lane by lane."""

import sys
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from nexus.access.rights import Caller
from nexus.admission.assigner import Explanation
from nexus.admission.lanes import Lane, Waiting, parse_lane
from nexus.runs.records import AttemptId, Run
from nexus.store.database import Transaction
from nexus.store.queries.attempts import IS_ATTEMPT, key_of
from nexus.store.queries.runs import IS_NO_RUNNER, is_visible_to
from nexus.store.queries.work.moves import PARENT_SHARD
from nexus.store.schema import attempts, runs

MAX_POSITION = 100_000
MAX_RECENT_STARTS = 200
MAX_SAMPLED = 1000

# This hops from each lane to the next along the index, where DISTINCT would read every waiting run.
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
# The limit comes before the join, or PostgreSQL might join all of the queue's attempts and then sort them.
_latest = (
    sa.select(attempts.c.run_seq, attempts.c.assigned_at)
    .where(attempts.c.queue == sa.bindparam("queue"), attempts.c.assigned_at.is_not(None))
    .where(attempts.c.number == 1)
    .order_by(attempts.c.assigned_at.desc())
    .limit(MAX_RECENT_STARTS)
    .subquery()
)
_RECENT_STARTS = sa.select(
    sa.select(runs.c.received_at).where(runs.c.seq == _latest.c.run_seq).scalar_subquery(),
    _latest.c.assigned_at,
).order_by(_latest.c.assigned_at.desc())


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
    """Return the run's place in its queue, from 1 to about `MAX_POSITION`, among runs the reader may see.

    A pool's runs wait only for each other.
    """
    counted = _AHEAD.where(is_visible_to(reader, is_narrowed=True)) if reader else _AHEAD
    query = sa.select(sa.func.count()).select_from(counted.subquery())
    ahead, pool = 0, parse_lane(run.lane).pool if run.lane else None
    for lane in lanes(tx):
        if (lane.queue, lane.pool) == (run.queue, pool) and (run.runner_of or not lane.is_of_runners):
            # Among runs of one priority the deeper go first.
            seq = run.seq if lane.depth == run.depth else sys.maxsize * (lane.depth > run.depth)
            place = {"key": lane.key, "rank": -run.priority, "seq": seq, "count": MAX_POSITION - ahead}
            ahead += tx.execute(query, place).scalar_one()
    return ahead + 1


def recent_starts(tx: Transaction, queue: str) -> list[tuple[float, float]]:
    """Return when each of the queue's latest runs arrived and when it left the queue, latest first."""
    return [(arrived, started) for arrived, started in tx.execute(_RECENT_STARTS, {"queue": queue}).all()]


def explanation(tx: Transaction, attempt: AttemptId) -> Explanation | None:
    stored = tx.execute(sa.select(attempts.c.placement).where(IS_ATTEMPT), key_of(attempt)).scalar()
    return msgspec.json.decode(stored, type=Explanation) if stored else None


def first_configuration_ids(tx: Transaction, lane: Lane) -> set[str]:
    first = _HEAD.with_only_columns(runs.c.configuration_id)
    return set(tx.execute(first, {"key": lane.key, "count": MAX_SAMPLED}).scalars())


def arrived_before(tx: Transaction, lane: Lane, moment: float, count: int) -> list[str]:
    """Look only at the lane's first `count` runs, so that a long lane of recent runs is not read through."""
    first = tx.execute(
        _HEAD.with_only_columns(runs.c.id, runs.c.received_at), {"key": lane.key, "count": count}
    )
    return [row.id for row in first if row.received_at < moment]


def backlogs(tx: Transaction) -> dict[str, Backlog]:
    """Return each queue's backlog, by the queue's name."""
    by_lane = (
        sa.select(runs.c.lane, sa.func.count().label("length"), sa.func.min(runs.c.seq).label("oldest"))
        .where(runs.c.lane.is_not(None))
        .group_by(runs.c.lane)
        .subquery()
    )
    query = sa.select(runs.c.queue, sa.func.sum(by_lane.c.length), sa.func.min(runs.c.received_at))
    query = query.join_from(by_lane, runs, runs.c.seq == by_lane.c.oldest).where(IS_NO_RUNNER)
    query = query.group_by(runs.c.queue)
    return {queue: Backlog(int(length), since) for queue, length, since in tx.execute(query)}


def overdue(tx: Transaction, limit: int) -> list[str]:
    """Return runs whose template's limit on waiting has come."""
    query = sa.select(runs.c.id).where(runs.c.start_by <= tx.now).order_by(runs.c.start_by)
    return list(tx.execute(query.limit(limit)).scalars())
