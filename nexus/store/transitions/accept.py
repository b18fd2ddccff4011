"""Accept: store a batch of new runs. A trigger writes the first line of each run's history."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from nexus.errors import BatchRefused, Conflict, InvalidRequest
from nexus.runs.events import EventKind
from nexus.runs.files import Attachment, not_uploaded
from nexus.runs.notifications import Notify
from nexus.runs.payloads import canonical_digest
from nexus.runs.records import Blob, Parent
from nexus.runs.stages import Stage
from nexus.store.bulk import insert_new
from nexus.store.database import Transaction, describe_error, in_chunks
from nexus.store.queries import deliveries, history, notifications, sweeps
from nexus.store.queries.relations import memos
from nexus.store.schema import configurations, runs
from nexus.store.transitions import dependencies, files
from nexus.store.writer import Operation
from nexus.templates.configuration import Configuration

# How long a configuration that was stored is taken to be there still, and not sent again.
TRUST_SECONDS = 1
# Noting each use of a configuration would have all API processes queue for its row.
USE_PRECISION_SECONDS = 600

_BAD_VALUE = (sa.exc.DataError, sa.exc.IntegrityError, UnicodeError, OverflowError)
_REFUSED_BY_PARENT = "The parent takes no more children: it, or a run above it, has failed or was cancelled."
_COLUMNS = (
    "id", "algorithm", "stage", "tag", "queue", "rank", "lane", "configuration_id", "dry_run", "parent_id",
    "parent_algorithm", "spawned_by", "depth", "idempotency_key", "request_digest", "api_version",
    "content_hash", "payload_valid_for", "received_by_host", "received_at", "modified_at", "finished_at",
    "payload_size", "payload_key", "payload_body", "submitted_by", "delegated_grants", "start_by",
    "max_wait_seconds", "sweep_id", "sweep_row", "retry_of", "gated_lane", "review_at", "not_before",
    "has_dependencies", "awaits_slot_of", "memo_key", "memo_of", "has_stored_result", "result_uri",
    "webhook", "runner_of", "code", "despite_failures", "schedule", "scheduled_time", "notify", "late_at",
)  # fmt: skip


class Idempotency(Struct, frozen=True):
    key: str
    request_digest: str


class NewRun(Struct, frozen=True, gc=False):
    id: str
    configuration: Configuration
    payload: Blob
    content_hash: str
    queue: str
    lane: str
    received_at: float
    received_by_host: str
    priority: int = 0
    tag: str | None = None
    dry_run: bool = False
    parent: Parent | None = None
    spawned_by: str | None = None
    depth: int = 0
    idempotency: Idempotency | None = None
    api_version: str | None = None
    payload_valid_for: str | None = None
    submitted_by: str | None = None
    delegated_grants: str | None = None
    sweep_id: str | None = None
    sweep_row: int | None = None
    retry_of: str | None = None
    after: tuple[str, ...] = ()
    not_before: float | None = None
    memo: memos.Memo | None = None
    webhook: str | None = None
    remark: str | None = None  # A second line for its history.
    runner_of: str | None = None
    code: str | None = None
    files: tuple[Attachment, ...] = ()
    uploader: str = ""  # The owner of its files' uploads.
    despite_failures: bool = False
    schedule: str | None = None
    scheduled_time: str | None = None
    notify: Notify | None = None

    @property
    def is_plain(self) -> bool:
        """Return whether its row is all there is to write, and no lock has to be held until then."""
        return not (
            self.parent
            or self.sweep_id
            or self.retry_of
            or self.after
            or self.memo
            or self.webhook
            or self.remark
            or self.files
        )


class Acceptor:
    """Accepts runs through one writer, and remembers which configurations it has just stored."""

    def __init__(self) -> None:
        self.operation: Operation[NewRun, str | InvalidRequest] = Operation(
            self._store, needs_transaction=lambda run: not run.is_plain
        )
        self._stored: set[str] = set()
        self._forget_at = 0.0

    def _store(self, tx: Transaction, batch: Sequence[NewRun]) -> Sequence[str | InvalidRequest]:
        if time.monotonic() > self._forget_at:
            self._stored, self._forget_at = set(), time.monotonic() + TRUST_SECONDS
        fresh = {
            run.configuration.id: run.configuration
            for run in batch
            if run.configuration.id not in self._stored
        }
        tx.after_commit.append(lambda: self._stored.update(fresh))
        return store_each(tx, batch, fresh.values())


def as_refusal(error: Exception, what: str) -> Exception:
    """Turn an error that the database raised for a submitted value into one for the submitter."""
    if isinstance(error, _BAD_VALUE):
        return InvalidRequest(f"The database cannot store this {what}: {describe_error(error)}")
    return error


def store_all(tx: Transaction, batch: Sequence[NewRun]) -> list[str]:
    """Store every run of the batch, or raise `BatchRefused`."""
    answers = store_each(tx, batch, [run.configuration for run in batch])
    if faults := {index: str(each) for index, each in enumerate(answers) if not isinstance(each, str)}:
        raise BatchRefused(faults)
    return list(map(str, answers))


def store_retries(tx: Transaction, retries: Sequence[NewRun]) -> list[str]:
    """Return the id of each earlier run's retry. If it had been retried already, that is the old id."""
    query = (
        sa.select(*runs.c["id", "retried_by", "stage"]).order_by(runs.c.seq).with_for_update(key_share=True)
    )
    earlier = [
        row
        for chunk in in_chunks([run.retry_of for run in retries])
        for row in tx.execute(query.where(runs.c.id.in_(chunk)))
    ]
    successors = {row.id: row.retried_by for row in earlier}
    if fresh := [run for run in retries if not successors.get(run.retry_of)]:
        # The earlier run is linked first, because a sweep's row has room for only one current run.
        links = [{"earlier": run.retry_of, "retried_by": run.id} for run in fresh]
        tx.execute(runs.update().where(runs.c.id == sa.bindparam("earlier")), links)
        history.append_each(
            tx, EventKind.RETRIED, {str(run.retry_of): f"It was retried as run {run.id}." for run in fresh}
        )
        store_all(tx, fresh)
        notifications.watch_again(tx, {run.sweep_id for run in fresh if run.sweep_id})
        # The retry of a run that completed is meant to do the work again, and not to resume at its end.
        unfinished = {row.id for row in earlier if row.stage != Stage.COMPLETED}
        files.pass_on_checkpoints(
            tx, {str(run.retry_of): run.id for run in fresh if run.retry_of in unfinished}
        )
    return [successors.get(run.retry_of) or run.id for run in retries]


def store_each(
    tx: Transaction, batch: Sequence[NewRun], unstored: Iterable[Configuration]
) -> Sequence[str | InvalidRequest]:
    """Return, for each run, the id that its caller should get, or why the run was not stored."""
    keep_configurations(tx, unstored)
    refusing = _parents_refusing_children(tx, batch)
    wanted = [run for run in batch if not (run.parent and run.parent.run_id in refusing) or run.dry_run]
    digests = {each.sha256 for run in batch for each in run.files}
    if deleted := digests - files.hold(tx, digests):  # Their last runs went since the request was checked.
        wanted = [run for run in wanted if deleted.isdisjoint(each.sha256 for each in run.files)]
    recalled = memos.recall(tx, {run.id: run.memo for run in wanted if run.memo})
    throttled = sweeps.throttled_among(tx, {run.sweep_id for run in wanted if run.sweep_id})
    rows = [_row(run, recalled.get(run.id), run.sweep_id in throttled) for run in wanted]
    count = insert_new(tx, runs, _COLUMNS, rows)
    tx.effects.may_open_gates |= any(run.after or run.not_before or run.sweep_id for run in wanted)
    ids = [run.id for run in batch]
    stored = set(ids) if count == len(batch) else _stored_among(tx, ids)
    # With a count of zero, any that are stored went in with an earlier commit, whose reply was lost.
    if count and (linked := [run for run in wanted if not run.is_plain and run.id in stored]):
        _link(tx, linked, recalled)
    return ids if len(stored) == len(batch) else _explain_absences(tx, batch, stored, deleted)


def earlier_submissions(tx: Transaction, asked: Sequence[Idempotency]) -> dict[Idempotency, str | Conflict]:
    """Answer each request whose key has been used before. Different requests may have the same key."""
    query = sa.select(runs.c.idempotency_key, runs.c.id, runs.c.request_digest)
    by_key = {
        row.idempotency_key: row
        for chunk in in_chunks([each.key for each in asked])
        for row in tx.execute(query.where(runs.c.idempotency_key.in_(chunk)))
    }
    return {
        each: made.id
        if made.request_digest == each.request_digest
        else Conflict(f"This Idempotency-Key was used for a different request, which made run {made.id}.")
        for each in asked
        if (made := by_key.get(each.key))
    }


def keep_configurations(tx: Transaction, used: Iterable[Configuration]) -> None:
    """Store configurations. The update is first, so retention either spares one or has already deleted it."""
    rows = sorted({each.id: (each.id, each.document, tx.now) for each in used}.values())
    for chunk in in_chunks(rows):
        is_stale = configurations.c.used_at < tx.now - USE_PRECISION_SECONDS
        is_ours = configurations.c.id.in_([row[0] for row in chunk])
        tx.execute(configurations.update().where(is_ours, is_stale).values(used_at=tx.now))
        insert_new(tx, configurations, ("id", "document", "used_at"), chunk)


def _parents_refusing_children(tx: Transaction, batch: Sequence[NewRun]) -> set[str]:
    parent_ids = {run.parent.run_id for run in batch if run.parent}
    if not parent_ids:
        return set()
    # The lock makes a cancel of the parent wait for this commit, so that its cascade sees the child.
    query = sa.select(runs.c.id, runs.c.refuses_children).where(runs.c.id.in_(parent_ids))
    return {row.id for row in tx.execute(query.with_for_update(read=True)) if row.refuses_children}


def _link(tx: Transaction, stored: Sequence[NewRun], recalled: Mapping[str, memos.Earlier]) -> None:
    dependencies.add(tx, {run.id: run.after for run in stored if run.after})
    files.attach(tx, {run.id: run.files for run in stored if run.files}, {run.uploader for run in stored})
    finished = [run for run in stored if run.dry_run or run.id in recalled]
    deliveries.add(tx, {run.id: run.webhook for run in finished if run.webhook})
    reused = {
        run.id: f"It reuses the result of run {recalled[run.id].id}." for run in stored if run.id in recalled
    }
    remarks = {run.id: run.remark for run in stored if run.remark and run.id not in reused}
    history.append_each(tx, EventKind.REMARK, remarks)
    history.append_each(tx, EventKind.REUSED, reused)
    notifications.note_ended_runs(tx, [run.id for run in finished if run.notify and not run.dry_run])


def _stored_among(tx: Transaction, run_ids: Sequence[str]) -> set[str]:
    query = sa.select(runs.c.id)
    return {row.id for chunk in in_chunks(run_ids) for row in tx.execute(query.where(runs.c.id.in_(chunk)))}


def _explain_absences(
    tx: Transaction, batch: Sequence[NewRun], stored: set[str], deleted: set[str]
) -> list[str | InvalidRequest]:
    absent = [run for run in batch if run.id not in stored]
    by_request = earlier_submissions(tx, [run.idempotency for run in absent if run.idempotency])
    by_row = sweeps.occupants(
        tx, [(run.sweep_id, run.sweep_row) for run in absent if run.sweep_id and run.sweep_row]
    )

    def answer(run: NewRun) -> str | InvalidRequest:
        if run.id in stored:
            return run.id
        if run.idempotency and run.idempotency in by_request:
            return by_request[run.idempotency]
        if occupant := by_row.get((run.sweep_id or "", run.sweep_row or 0)):
            return (
                occupant.id
                if _has_parameters_of(run, occupant)
                else Conflict(f"Row {run.sweep_row} has other parameters, in run {occupant.id}.")
            )
        lost = (not_uploaded(each.name) for each in run.files if each.sha256 in deleted)
        return InvalidRequest(next(lost, _REFUSED_BY_PARENT))

    return list(map(answer, batch))


def _has_parameters_of(run: NewRun, occupant: sweeps.Occupant) -> bool:
    """Parameters that are kept in the object store are compared by their checksum, and not fetched."""
    ours, theirs = run.payload.body, occupant.payload_body
    if ours is None or theirs is None:
        return (run.content_hash, run.payload.size) == (occupant.content_hash, occupant.payload_size)
    return ours == theirs or canonical_digest(memoryview(ours)) == canonical_digest(memoryview(theirs))


def _row(run: NewRun, earlier: memos.Earlier | None, is_throttled: bool) -> tuple[Any, ...]:
    parent, idempotency, now = run.parent, run.idempotency, run.received_at
    is_done = run.dry_run or earlier is not None
    needs_review = not is_done and bool(run.after or run.not_before)
    is_gated = needs_review or (is_throttled and not is_done)
    is_queued = not (is_done or is_gated)
    max_wait = run.configuration.spec.dispatch.max_wait_seconds
    return (
        run.id, run.configuration.algorithm, "COMPLETED" if is_done else "BUFFERED", run.tag, run.queue,
        -run.priority, run.lane if is_queued else None, run.configuration.id, run.dry_run,
        parent and parent.run_id, parent and parent.algorithm, run.spawned_by, run.depth,
        idempotency and idempotency.key, idempotency and idempotency.request_digest,
        run.api_version, run.content_hash, run.payload_valid_for, run.received_by_host, now,
        now, now if is_done else None,
        run.payload.size, run.payload.key, run.payload.body, run.submitted_by, run.delegated_grants,
        now + max_wait if max_wait and is_queued else None, max_wait, run.sweep_id, run.sweep_row,
        run.retry_of, run.lane if is_gated else None, now if needs_review else None, run.not_before,
        True if run.after else None, run.sweep_id if is_gated and not needs_review else None,
        run.memo.key if run.memo and not is_done else None, earlier and earlier.id,
        earlier is not None and earlier.has_stored_result, earlier and earlier.result_uri, run.webhook,
        run.runner_of, run.code, run.despite_failures or None, run.schedule, run.scheduled_time,
        run.notify and run.notify.document,
        run.notify.late_at(run.not_before or now) if run.notify and not is_done else None,
    )  # fmt: skip
