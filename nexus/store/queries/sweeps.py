"""Stores sweeps. A sweep has numbered rows, and each row is the latest of a run and its retries."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import msgspec
import sqlalchemy as sa
from msgspec import Struct, structs

from nexus.access.rights import ANYONE, Caller
from nexus.errors import Conflict, Unavailable
from nexus.runs.records import Sweep
from nexus.runs.stages import FAILURES, UNFINISHED, Stage, Status
from nexus.runs.sweeps import Resume
from nexus.store.database import Transaction, in_chunks, unindexed
from nexus.store.queries.outputs import provenance
from nexus.store.queries.runs import EXECUTES, IS_CURRENT_ROW, is_visible_to
from nexus.store.schema import runs, sweeps

ENDING_CHARACTERS = 500
RECENT_SECONDS = 300
TEMPLATE = "template"  # This is the name of the configuration's own entry among a sweep's versions.
IMAGE = "its image"

_SWEEPS = sa.select(*(sweeps.c[name] for name in Sweep.__struct_fields__))


class Occupant(Struct, frozen=True):
    id: str
    content_hash: str
    payload_size: int
    payload_body: bytes | None


class SweepStart(Struct, frozen=True):
    """What a request says of a sweep, beyond the sweep's own fields."""

    key: str | None = None
    resume: Resume | None = Resume.ALWAYS  # None starts a new sweep, which takes the key over.
    request_digest: str | None = None
    # These are the versions of the template and its sources, by name.
    versions: Mapping[str, str | None] = {}
    is_by_run: bool = False


class Progress(Struct, frozen=True):
    """A sweep's progress, counted over each row's latest run."""

    stages: dict[Stage, int]
    reused: int
    executing: int = 0
    recent: int = 0  # So many rows were computed and finished in the last `RECENT_SECONDS`.
    last_finished_at: float = 0

    @property
    def statuses(self) -> Counter[Status]:
        counts = Counter({Status.RUNNING: self.executing, Status.WAITING: -self.executing})
        for stage, count in self.stages.items():
            counts[Status.of(stage, False)] += count
        return counts

    @property
    def submitted(self) -> int:
        return sum(self.stages.values())

    @property
    def finished(self) -> int:
        return sum(count for stage, count in self.stages.items() if stage.is_final)

    def has_finished(self, sweep: Sweep) -> bool:
        """Return whether every row has ended.

        Failed and cancelled rows count, or one bad row would keep a nightly sweep from running again.
        """
        return self.finished == self.submitted >= (sweep.rows or 1)


class Row(Struct, frozen=True, gc=False):
    row: int
    id: str
    stage: str
    retry_of: str | None


class FailedRow(Struct, frozen=True):
    row: int
    id: str
    stage: str
    kind: str | None
    cause: str | None
    ending: str | None  # This is the end of the failure's details.


def get(tx: Transaction, sweep_id: str) -> Sweep | None:
    return _first(tx, _SWEEPS.where(sweeps.c.id == sweep_id))


def latest_of(tx: Transaction, owner: str | None) -> Sweep | None:
    """Return the sweep that this caller last started or resumed."""
    query = _SWEEPS.where(sweeps.c.owner == owner, sweeps.c.requested_at.is_not(None))
    return _first(tx, query.order_by(sweeps.c.requested_at.desc(), sweeps.c.seq.desc()).limit(1))


def start_or_resume(tx: Transaction, wanted: Sweep, start: SweepStart) -> Sweep:
    with_key = _SWEEPS.where(sweeps.c.resume_key == start.key if start.key else sa.false())
    sweep = get(tx, wanted.id)
    if sweep is None:
        # The key is taken from the sweep that was judged, and from no other. If two requests find the same
        # finished sweep, the second therefore leaves the first one's new sweep alone, and joins it.
        if (earlier := _first(tx, with_key)) and not _is_resumed(tx, earlier, start):
            _drop_key(tx, earlier.id)
        row = {name: value for name, value in structs.asdict(wanted).items() if name != "seq"} | {
            "resume_key": start.key,
            "request_digest": start.request_digest,
            "versions": msgspec.json.encode(start.versions).decode(),
        }
        tx.execute(tx.upsert(sweeps).values(row).on_conflict_do_nothing())
        sweep = get(tx, wanted.id) or _first(tx, with_key)
        is_a_rivals = sweep and sweep.id != wanted.id and sweep != earlier
        if sweep is None or (is_a_rivals and not _is_resumed(tx, sweep, start)):
            raise Unavailable("The same sweep is being started afresh by another request.")
    if sweep.owner == wanted.owner and not start.is_by_run:
        tx.execute(sweeps.update().where(sweeps.c.id == sweep.id).values(requested_at=tx.now))
    return sweep


def forget_sizes(tx: Transaction, sweep_ids: Collection[str]) -> None:
    """Forget the announced size and the key of each finished sweep, before some of its rows are deleted.

    The deleted rows would otherwise seem not to have been submitted, and a resume would run them again.
    """
    is_announced = sweeps.c.rows.is_not(None) | sweeps.c.resume_key.is_not(None)
    for row in tx.execute(_SWEEPS.where(sweeps.c.id.in_(sweep_ids), is_announced)).all():
        if final_progress(tx, sweep := Sweep(*row)):
            tx.execute(sweeps.update().where(sweeps.c.id == sweep.id).values(rows=None, resume_key=None))


def has_row_that_may_succeed(tx: Transaction, sweep_id: str, without: Collection[str]) -> bool:
    """Return whether the sweep has a row, apart from these runs, that has completed or may yet complete."""
    may_succeed = unindexed(runs.c.stage).in_((*UNFINISHED, Stage.COMPLETED))
    query = sa.select(runs.c.seq).where(is_row_of(sweep_id, ANYONE), may_succeed, runs.c.id.not_in(without))
    return tx.execute(query.limit(1)).first() is not None


def final_progress(tx: Transaction, sweep: Sweep) -> Progress | None:
    """Return the sweep's progress if it has finished. A look at its last row often spares a count."""
    if sweep.rows == 0 and not rows_after(tx, sweep.id, ANYONE, 0, 1):
        return Progress({}, 0)
    query = sa.select(runs.c.sweep_row, runs.c.finished_at).where(runs.c.sweep_id == sweep.id, IS_CURRENT_ROW)
    last = tx.execute(query.order_by(runs.c.sweep_row.desc()).limit(1)).first()
    if last is None or last.finished_at is None or last.sweep_row < (sweep.rows or 0):
        return None
    return done if (done := progress(tx, sweep.id, ANYONE)).has_finished(sweep) else None


def last_activity(tx: Transaction, sweep: Sweep) -> float:
    """Return when the sweep was last asked for, or its newest run ended."""
    newest = (
        sa.select(runs.c.modified_at).where(runs.c.sweep_id == sweep.id).order_by(runs.c.seq.desc()).limit(1)
    )
    watched = sa.select(sweeps.c.watched_since).where(sweeps.c.id == sweep.id)
    return max(tx.execute(query).scalar() or sweep.created_at for query in (newest, watched))


def first_unfinished(tx: Transaction, sweep_id: str, from_seq: int) -> int | None:
    query = sa.select(runs.c.seq).where(runs.c.sweep_id == sweep_id, runs.c.seq >= from_seq)
    return tx.execute(
        query.where(unindexed(runs.c.stage).in_(UNFINISHED)).order_by(runs.c.seq).limit(1)
    ).scalar()


def rows_after(tx: Transaction, sweep_id: str, reader: Caller, after_row: int, limit: int) -> list[Row]:
    """Return the latest run of each row, in order."""
    query = sa.select(*runs.c["sweep_row", "id", "stage", "retry_of"]).order_by(runs.c.sweep_row).limit(limit)
    return [
        Row(*row)
        for row in tx.execute(query.where(is_row_of(sweep_id, reader), runs.c.sweep_row > after_row))
    ]


def newest(tx: Transaction, reader: Caller, limit: int, before_seq: int | None) -> list[Sweep]:
    query = _SWEEPS.where(is_readable_by(reader)).order_by(sweeps.c.seq.desc()).limit(limit)
    return [
        Sweep(*row) for row in tx.execute(query.where(sweeps.c.seq < before_seq) if before_seq else query)
    ]


def is_visible(tx: Transaction, sweep_id: str, reader: Caller) -> bool:
    return _first(tx, _SWEEPS.where(sweeps.c.id == sweep_id, is_readable_by(reader))) is not None


def throttled_among(tx: Transaction, sweep_ids: Collection[str], *, lock: bool = True) -> dict[str, int]:
    """Return the sweeps that have a limit, with their limits.

    The lock keeps a sweep from getting a limit while its runs are let into their queue.
    """
    if not sweep_ids:
        return {}
    query = sa.select(sweeps.c.id, sweeps.c.max_parallel).where(sweeps.c.id.in_(sweep_ids))
    rows = tx.execute(query.with_for_update(read=True) if lock else query)
    return {sweep_id: limit for sweep_id, limit in rows if limit}


def occupants(tx: Transaction, places: Sequence[tuple[str, int]]) -> dict[tuple[str, int], Occupant]:
    rows_by_sweep = defaultdict(list)
    for sweep_id, row in places:
        rows_by_sweep[sweep_id].append(row)
    # `IS_CURRENT_ROW` is not used, because SQLite would take its `IS NOT NULL` for a range, and read the
    # whole sweep.
    query = sa.select(*runs.c["sweep_row", *Occupant.__struct_fields__]).where(runs.c.retried_by.is_(None))
    return {
        (sweep_id, row): Occupant(*fields)
        for sweep_id, rows in rows_by_sweep.items()
        for chunk in in_chunks(rows)
        for row, *fields in tx.execute(query.where(runs.c.sweep_id == sweep_id, runs.c.sweep_row.in_(chunk)))
    }


def progress(tx: Transaction, sweep_id: str, reader: Caller) -> Progress:
    stage = unindexed(runs.c.stage)
    is_recent = (runs.c.finished_at > tx.now - RECENT_SECONDS) & runs.c.memo_of.is_(None)
    query = sa.select(
        stage,
        sa.func.count(),
        sa.func.count(runs.c.memo_of),
        sa.func.sum(EXECUTES),
        sa.func.count().filter(is_recent),
        sa.func.max(runs.c.finished_at),
    )
    rows = tx.execute(query.where(is_row_of(sweep_id, reader)).group_by(stage)).all()
    reused, executing, recent = (sum(int(row[column]) for row in rows) for column in (2, 3, 4))
    last_finished_at = max((row[5] or 0 for row in rows), default=0)
    return Progress({Stage(row[0]): row[1] for row in rows}, reused, executing, recent, last_finished_at)


def failed_rows(tx: Transaction, sweep_id: str, reader: Caller, limit: int) -> list[FailedRow]:
    details = runs.c.failure_details
    start = sa.func.length(details) - ENDING_CHARACTERS
    query = sa.select(
        *runs.c["sweep_row", "id", "stage", "failure_kind"],
        sa.func.substr(runs.c.failure_cause, 1, ENDING_CHARACTERS),
        sa.func.substr(details, sa.case((start > 0, start), else_=1)),
    ).where(is_row_of(sweep_id, reader), unindexed(runs.c.stage).in_(FAILURES))
    return [FailedRow(*row) for row in tx.execute(query.order_by(runs.c.sweep_row).limit(limit))]


def _is_resumed(tx: Transaction, earlier: Sweep, start: SweepStart) -> bool:
    """Return whether the request gets the earlier sweep.

    Raise `Conflict` if it may neither get that sweep nor take its place.
    """
    if start.resume is None:
        return False
    query = sa.select(sweeps.c.request_digest, sweeps.c.versions).where(sweeps.c.id == earlier.id)
    digest, stored = tx.execute(query).first() or (None, None)
    if digest and start.request_digest not in (None, digest):
        raise Conflict(f"This key was used for a different request, which made sweep {earlier.id}.")
    if start.resume is Resume.ALWAYS:
        return True
    done = progress(tx, earlier.id, ANYONE)
    if done.has_finished(earlier):
        return False
    versions = msgspec.json.decode(stored or "{}")
    # The first sweep of an image begins before its digest is known.
    first_rows = provenance.of_runs(tx, [each.id for each in rows_after(tx, earlier.id, ANYONE, 0, 100)])
    versions[IMAGE] = next(filter(None, (each.image_digest for each in first_rows.values())), None)
    changed = [
        name
        for name, version in versions.items()
        if version and start.versions.get(name) not in (None, version)
    ]
    if changed and not done.submitted:  # The earlier sweep has nothing that would be worth keeping.
        return False
    if changed and start.resume is Resume.UNCHANGED:
        what = "its template" if TEMPLATE in changed else changed[0]
        raise Conflict(
            f"Sweep {earlier.id} of the same rows is unfinished, and {what} has changed since it began."
        )
    return True


def _drop_key(tx: Transaction, sweep_id: str) -> None:
    tx.execute(sweeps.update().where(sweeps.c.id == sweep_id).values(resume_key=None))


def is_row_of(sweep_id: str, reader: Caller) -> sa.ColumnElement[bool]:
    return sa.and_(runs.c.sweep_id == sweep_id, IS_CURRENT_ROW, is_visible_to(reader, is_narrowed=True))


def is_readable_by(reader: Caller) -> sa.ColumnElement[bool]:
    if reader.reads_all_runs:
        return sa.true()
    has_visible_run = sa.exists().where(
        runs.c.sweep_id == sweeps.c.id, is_visible_to(reader, is_narrowed=True)
    )
    return (sweeps.c.owner == reader.title) | has_visible_run


def _first(tx: Transaction, query: sa.Executable) -> Sweep | None:
    row = tx.execute(query).first()
    return Sweep(*row) if row else None
