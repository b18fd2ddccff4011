"""Reading runs, with their payloads and results."""

import math
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from nexus.access.rights import ANYONE, Caller, Grants
from nexus.errors import NotFound
from nexus.runs.filters import RunFilter
from nexus.runs.records import SWEEP_PREFIX, Attempt, AttemptId, Blob, Parent, RetryBudget, Run
from nexus.runs.stages import AttemptState, Stage, Status
from nexus.store.database import Transaction, in_chunks, unindexed
from nexus.store.lists import is_listed
from nexus.store.queries.relations import lineage
from nexus.store.schema import IS_IN_NAMED_QUEUE, attempts, configurations, dependencies, results, runs
from nexus.templates.models import DEFAULT_QUEUE

_Query = sa.Select[*tuple[Any, ...]]
_Condition = sa.ColumnElement[bool]

_ID_RANGE = ("00000000-0000-0000-0000-000000000000", "ffffffff-ffff-ffff-ffff-ffffffffffff")
_DERIVED = ("stage", "priority", "parent", "retry_budget", "attempt")
_COPIED = [name for name in Run.__struct_fields__ if name not in _DERIVED]
_ATTEMPT = [attempts.c[name] for name in ("number", *Attempt.__struct_fields__[1:])]
CURRENT_ATTEMPT = (attempts.c.run_seq == runs.c.seq) & (attempts.c.number == runs.c.attempt)
_RUNS = sa.select(
    *(runs.c[name] for name in _COPIED),
    *runs.c["stage", "rank", "parent_algorithm", "parent_id", "retries_left", "seconds_left"],
    *_ATTEMPT,
).join_from(runs, attempts, CURRENT_ATTEMPT, isouter=True)
IS_NO_RUNNER = runs.c.runner_of.is_(None)
IS_CURRENT_ROW = runs.c.sweep_row.is_not(None) & runs.c.retried_by.is_(None)
_latest = attempts.alias("latest")
_IS_LATEST = (_latest.c.run_seq == runs.c.seq) & (_latest.c.number == runs.c.attempt)
_IS_PLACED = runs.c.lane.is_(None) & runs.c.gated_lane.is_(None)
_has_started = (
    sa.select(sa.func.count(_latest.c.started_at)).where(_IS_LATEST).correlate(runs).scalar_subquery()
)
# This is 1 or 0, as `Run.status` has it. Its constants are inline, so that a query can group by it.
EXECUTES = sa.case(
    ((unindexed(runs.c.stage) == sa.literal_column("'RUNNING'")) & _IS_PLACED, _has_started),
    else_=sa.literal_column("0"),
)
SHARD = sa.select(_latest.c.shard).where(_IS_LATEST, _IS_PLACED).correlate(runs).scalar_subquery()
_maker = runs.alias("maker")  # This is the run itself, or the run whose result it reuses.
_RESULTS = (
    sa.select(runs.c.id, *results.c["size", "body", "key", "content_type"])
    .join_from(runs, _maker, _maker.c.id == sa.func.coalesce(runs.c.memo_of, runs.c.id))
    .join(results, results.c.run_seq == _maker.c.seq)
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
)
_PAYLOADS = sa.select(*runs.c["id", "payload_size", "payload_body", "payload_key"]).where(
    runs.c.id.in_(sa.bindparam("ids", expanding=True))
)
_OUTCOMES = sa.select(*runs.c["id", "stage", "result_uri", "has_stored_result", "seq", "memo_of"]).where(
    is_listed(runs.c.id, "ids")
)
_SEQS = sa.select(runs.c.id, runs.c.seq).where(is_listed(runs.c.id, "ids"))
_BODIES = sa.select(
    *results.c["run_seq", "size", "content_type"],
    sa.case((results.c.size <= sa.bindparam("most"), results.c.body)),
).where(is_listed(results.c.run_seq, "seqs"))
_BY_IDS = _RUNS.where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))


class StoredOutcome(Struct, gc=False):
    id: str
    stage: str
    result_uri: str | None
    has_stored_result: bool
    result_seq: int  # The `seq` of the run that made its result, which is another's if it reuses one.
    memo_of: str | None


def get(tx: Transaction, run_id: str) -> Run | None:
    return get_many(tx, [run_id]).get(run_id)


def get_many(tx: Transaction, run_ids: Sequence[str]) -> dict[str, Run]:
    return {row.id: _run(row) for chunk in in_chunks(run_ids) for row in tx.execute(_BY_IDS, {"ids": chunk})}


def newest(
    tx: Transaction, matching: RunFilter, limit: int, before_seq: int | None = None, reader: Caller = ANYONE
) -> list[Run]:
    is_older = sa.true() if before_seq is None else runs.c.seq < before_seq
    found = _search(tx, _RUNS.where(is_older).order_by(runs.c.seq.desc()).limit(limit), matching, reader)
    return sorted(found, key=lambda run: -run.seq)[:limit]


def oldest(tx: Transaction, matching: RunFilter, limit: int, seqs: range, reader: Caller) -> list[Run]:
    query = _RUNS.where(runs.c.seq >= seqs.start, runs.c.seq < seqs.stop).order_by(runs.c.seq).limit(limit)
    return sorted(_search(tx, query, matching, reader), key=lambda run: run.seq)[:limit]


def by_row(tx: Transaction, matching: RunFilter, limit: int, after_row: int, reader: Caller) -> list[Run]:
    """Return the latest run of each row of the filter's sweep."""
    query = _RUNS.where(IS_CURRENT_ROW, runs.c.sweep_row > after_row).order_by(runs.c.sweep_row)
    return _search(tx, query.limit(limit), matching, reader)


def ids_of(tx: Transaction, seqs: Sequence[int]) -> dict[int, str]:
    return {
        row.seq: row.id for row in tx.execute(sa.select(*runs.c["seq", "id"]).where(runs.c.seq.in_(seqs)))
    }


def next_seq(tx: Transaction) -> int:
    return (tx.execute(sa.select(sa.func.max(runs.c.seq))).scalar() or 0) + 1


def visible_among(tx: Transaction, run_ids: Sequence[str], reader: Caller) -> dict[str, bool]:
    """Return those of the runs that the reader may read, each with whether it has finished."""
    query = sa.select(runs.c.id, runs.c.finished_at).where(is_visible_to(reader, is_narrowed=True))
    return {
        run_id: finished_at is not None
        for chunk in in_chunks(run_ids)
        for run_id, finished_at in tx.execute(query.where(runs.c.id.in_(chunk)))
    }


def finished_among(tx: Transaction, run_ids: Sequence[str]) -> list[str]:
    finished = sa.select(runs.c.id).where(runs.c.finished_at.is_not(None))
    return [
        row.id for chunk in in_chunks(run_ids) for row in tx.execute(finished.where(runs.c.id.in_(chunk)))
    ]


def outcomes_of(tx: Transaction, run_ids: Sequence[str], reader: Caller) -> list[StoredOutcome]:
    """Return how those of the runs stand that the reader may read."""
    query = _OUTCOMES if reader.reads_all_runs else _OUTCOMES.where(is_visible_to(reader, is_narrowed=True))
    found = list(starmap(StoredOutcome, tx.execute(query, {"ids": run_ids}).all()))
    if reusing := [each for each in found if each.memo_of]:
        seqs = {row.id: row.seq for row in tx.execute(_SEQS, {"ids": [each.memo_of for each in reusing]})}
        for each in reusing:
            each.result_seq = seqs.get(each.memo_of, 0)
    return found


def small_results(
    tx: Transaction, seqs: Sequence[int], most: int
) -> dict[int, tuple[int, str, bytes | None]]:
    """Return each result's size and type, and its body if that is in the database and within `most` bytes."""
    return {
        row[0]: (row[1], row[2], row[3]) for row in tx.execute(_BODIES, {"seqs": seqs, "most": most}).all()
    }


def configuration_document(tx: Transaction, configuration_id: str) -> str:
    query = sa.select(configurations.c.document).where(configurations.c.id == configuration_id)
    return str(tx.execute(query).scalar_one())


def payload(tx: Transaction, run: Run) -> Blob:
    if (found := payloads_of(tx, [run.id]).get(run.id)) is None:
        raise NotFound(f"Run {run.id} has been deleted.")
    return found


def payloads_of(tx: Transaction, run_ids: Sequence[str]) -> dict[str, Blob]:
    return {run_id: Blob(*blob) for run_id, *blob in tx.execute(_PAYLOADS, {"ids": run_ids})}


def result(tx: Transaction, run_id: str) -> Blob | None:
    return results_of(tx, [run_id]).get(run_id)


def results_of(tx: Transaction, run_ids: Sequence[str]) -> dict[str, Blob]:
    return {run_id: Blob(*blob) for run_id, *blob in tx.execute(_RESULTS, {"ids": run_ids})}


def attempts_of(tx: Transaction, run: Run) -> list[Attempt]:
    rows = tx.execute(sa.select(*_ATTEMPT).where(attempts.c.run_seq == run.seq).order_by(attempts.c.number))
    return [
        Attempt(AttemptId(run.id, number), shard, AttemptState(state), *rest)
        for number, shard, state, *rest in rows
    ]


def retry_budget_of(retries: int | None, seconds: int | None) -> RetryBudget | None:
    return None if retries is None else RetryBudget(retries, seconds)


def is_visible_to(reader: Caller, *, is_narrowed: bool) -> sa.ColumnElement[bool]:
    """Return a condition for the runs that the reader may read.

    Pass `is_narrowed` if the query has a better index to go by.
    """
    algorithm = unindexed(runs.c.algorithm) if is_narrowed else runs.c.algorithm
    if reader.attempt:
        return runs.c.id.in_(lineage.family_of(reader.attempt.run_id))
    return is_covered_by(reader.grants, algorithm, runs.c.queue)


def is_covered_by(
    grants: Grants, algorithm: sa.ColumnElement[str], queue: sa.ColumnElement[str]
) -> sa.ColumnElement[bool]:
    """Return a condition for the rows whose algorithm and queue one of the grants covers."""
    covered = (
        sa.and_(
            algorithm.in_(grant.algorithms) if grant.algorithms else sa.true(),
            queue.in_(grant.queues) if grant.queues else sa.true(),
        )
        for grant in grants
    )
    return sa.or_(sa.false(), *covered)


def _search(tx: Transaction, query: _Query, matching: RunFilter, reader: Caller) -> list[Run]:
    return [_run(row) for part in narrowed(tx, query, matching, reader) for row in tx.execute(part)]


def narrowed(tx: Transaction, query: _Query, matching: RunFilter, reader: Caller) -> list[_Query]:
    """Return queries that together give each matching run once."""
    conditions = _narrowing(matching)
    is_narrowed = bool(conditions or reader.attempt)
    conditions += [is_visible_to(reader, is_narrowed=is_narrowed), IS_NO_RUNNER]
    conditions += _in_period(tx, matching, is_narrowed=is_narrowed)
    for name in ("algorithm", "queue"):
        if (wanted := getattr(matching, name)) is not None:
            conditions.append((unindexed(runs.c[name]) if is_narrowed else runs.c[name]) == wanted)
    if matching.queue not in (None, DEFAULT_QUEUE):
        query = query.where(sa.text(f"runs.{IS_IN_NAMED_QUEUE}"))
    if matching.only_held:
        conditions.append(runs.c.restored_at.is_not(None))
    if matching.only_latest:
        conditions.append(runs.c.retried_by.is_(None))
    if matching.shard is not None:
        conditions.append(SHARD.in_([matching.shard]))
    query = query.where(*conditions)
    # Each value gets its own scan of an index, because a single query would sort all the runs that have any
    # of the values.
    if matching.stages or matching.statuses:
        walks = _in_stages(matching, unindexed(runs.c.stage) if is_narrowed else runs.c.stage)
        return [query.where(sa.or_(sa.false(), *walks))] if is_narrowed else list(map(query.where, walks))
    if not is_narrowed and matching.algorithm is None and all(grant.algorithms for grant in reader.grants):
        names = {name for grant in reader.grants for name in grant.algorithms}
        return [query.where(runs.c.algorithm == name) for name in names]
    return [query]


def _narrowing(matching: RunFilter) -> list[_Condition]:
    """Return the conditions that leave few runs, and whose index a query should therefore go by."""
    conditions = [
        runs.c[name] == wanted
        for name in ("tag", "parent_id", "sweep_id", "schedule")
        if (wanted := getattr(matching, name)) is not None
    ]
    if matching.id_start is not None:
        conditions.append(starts_with(runs.c.id, matching.id_start))
    if matching.after is not None:
        its_sweep = (
            sa.select(SWEEP_PREFIX + _maker.c.sweep_id).where(_maker.c.id == matching.after).scalar_subquery()
        )
        is_it = dependencies.c.upstream_id.in_([matching.after, SWEEP_PREFIX + matching.after, its_sweep])
        conditions.append(runs.c.id.in_(sa.select(dependencies.c.run_id).where(is_it)))
    if matching.before is not None:
        upstreams = sa.select(dependencies.c.upstream_id).where(dependencies.c.run_id == matching.before)
        conditions.append(runs.c.id.in_(upstreams))
    return conditions


def starts_with(ids: sa.ColumnElement[str], start: str) -> _Condition:
    # The bounds are whole ids, because some of PostgreSQL's collations pass over hyphens.
    lowest, highest = (start + end[len(start) :] for end in _ID_RANGE)
    return ids.between(lowest, highest) & ids.startswith(start, autoescape=True)


def _in_period(tx: Transaction, matching: RunFilter, *, is_narrowed: bool) -> list[_Condition]:
    """Lists go by `seq`. So the period's range of `seq` is looked up first, and the list reads only that."""
    conditions: list[_Condition] = []
    for name, start, end in (
        ("received_at", matching.since, matching.until),
        ("finished_at", matching.finished_since, None),
    ):
        if start is None and end is None:
            continue
        period = {"start": start or 0, "end": math.inf if end is None else end}
        # Adding 0 hides a column from its index, so that the database goes by the index that is meant.
        conditions += [runs.c[name] + 0 >= period["start"], runs.c[name] + 0 < period["end"]]
        if not is_narrowed:
            ends = sa.select(sa.func.min(runs.c.seq + 0), sa.func.max(runs.c.seq + 0))
            first, last = tx.execute(
                ends.where(runs.c[name] >= period["start"], runs.c[name] < period["end"])
            ).one()
            conditions.append(runs.c.seq.between(first or 0, last or 0))
    return conditions


def _in_stages(matching: RunFilter, column: sa.ColumnElement[str]) -> list[_Condition]:
    wanted, conditions = set(matching.statuses or Status), []
    for stage in set(matching.stages or Stage):
        if_executing, if_not = (Status.of(stage, is_executing) in wanted for is_executing in (True, False))
        if if_executing and if_not:
            conditions.append(column == stage)
        elif if_executing or if_not:
            conditions.append((column == stage) & EXECUTES.in_([int(if_executing)]))
    return conditions


def _run(row: sa.Row[*tuple[Any, ...]]) -> Run:
    stage, rank, parent_algorithm, parent_id, retries, seconds, number, shard, state, *rest = row[
        len(_COPIED) :
    ]
    return Run(
        **dict(zip(_COPIED, row, strict=False)),
        stage=Stage(stage),
        priority=-rank,
        parent=parent_id and Parent(parent_algorithm, parent_id),
        retry_budget=retry_budget_of(retries, seconds),
        attempt=number and Attempt(AttemptId(row.id, number), shard, AttemptState(state), *rest),
    )
