"""Observe: record what has become of attempts' Jobs, from their creation to their end.

The caller has locked the attempts with `attempts.lock`, unless a function says that it takes the locks.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from nexus.metrics import Step
from nexus.runs.events import EventKind
from nexus.runs.jobs import Reason
from nexus.runs.outcomes import Outcome
from nexus.runs.records import AttemptId, Usage
from nexus.runs.stages import LIVE, UNDER_WAY, AttemptState, Stage
from nexus.runs.text.logs import LogLimit
from nexus.store.database import Transaction, unindexed
from nexus.store.queries import history
from nexus.store.queries.attempts import IS_ATTEMPT, KNOWN_USAGE, Recorded, is_in, key_of, lock, usage_values
from nexus.store.queries.outputs import logs
from nexus.store.queries.work import job_results
from nexus.store.schema import attempts, images, runs
from nexus.store.transitions import telemetry
from nexus.store.writer import Operation

_CHANGE = attempts.update().where(IS_ATTEMPT)
_CHANGE_LIVE = _CHANGE.where(is_in(LIVE))
_CHANGE_ASSIGNED = _CHANGE.where(attempts.c.state == AttemptState.ASSIGNED)
_POSTPONE = _CHANGE_ASSIGNED.values(failed_launches=attempts.c.failed_launches + 1)
# A call from one member of a gang does not show that the others have overcome their problems.
_SIGN_OF_LIFE = _CHANGE_LIVE.values(
    started_at=sa.func.coalesce(attempts.c.started_at, sa.bindparam("now")),
    **{
        name: sa.case((attempts.c.replicas.is_not(None), attempts.c[name]))
        for name in ("note", "reason_code")
    },
)
_STORE_RESULT = _CHANGE_LIVE.values(
    result=sa.func.coalesce(sa.bindparam("outcome", type_=attempts.c.result.type), attempts.c.result)
)
_END = _CHANGE_LIVE.values(KNOWN_USAGE)
_MARK_RUNNING = (
    runs.update()
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
    .where(unindexed(runs.c.stage) == Stage.BUFFERED)
    .values(stage=Stage.RUNNING, modified_at=sa.bindparam("now"))
)


class PendingResult(Struct, frozen=True):
    """A Job's result, which becomes its run's outcome at `due_at` unless the algorithm reports first."""

    attempt: AttemptId
    outcome: Outcome | None  # None keeps the outcome that is stored already.
    due_at: float


def record_jobs(
    tx: Transaction,
    uids: Mapping[AttemptId, str],
    recorded: Mapping[AttemptId, Recorded],
    *,
    have_started: bool = False,
) -> None:
    """Record the Jobs of attempts that are ASSIGNED, which makes their runs RUNNING."""
    if not uids:
        return
    values = {"launched_at": tx.now, "due_at": None, "note": None, "needs_log": True} | (
        {"state": AttemptState.STARTED, "started_at": tx.now}
        if have_started
        else {"state": AttemptState.PENDING}
    )
    _change_each(tx, _CHANGE_ASSIGNED, {attempt: values | {"job_uid": uid} for attempt, uid in uids.items()})
    run_ids = [attempt.run_id for attempt in uids]
    tx.execute(_MARK_RUNNING, {"ids": run_ids, "now": tx.now})
    history.append(tx, EventKind.JOB_CREATED, run_ids, "Its Job was created.", unless_finished=True)
    telemetry.launched(tx, {attempt: recorded[attempt] for attempt in uids})
    if have_started:
        _note_starts(tx, uids, recorded)


def note_versions(tx: Transaction, versions: Mapping[AttemptId, str]) -> None:
    """Record the version of its template's files with which each attempt was started on a local shard."""
    _change_each(tx, _CHANGE, {attempt: {"code": version} for attempt, version in versions.items()})


def postpone_launches(tx: Transaction, failures: Mapping[AttemptId, tuple[str, float]]) -> None:
    """Record, for each attempt, why its Job could not be created, and the seconds until the next try."""
    changes = {attempt: {"note": why, "due_at": tx.now + wait} for attempt, (why, wait) in failures.items()}
    _change_each(tx, _POSTPONE, changes)
    tx.effects.may_admit_more |= bool(failures)  # Another shard may take these runs.


def take_over_launches(tx: Transaction, shard: str) -> None:
    """Count the launches that a shard's last holder left open as failed.

    Nobody knows which of them it had begun, so any of them may have a Job in the shard's cluster.
    """
    left_open = attempts.update().where(attempts.c.state == AttemptState.ASSIGNED, attempts.c.shard == shard)
    tx.execute(left_open.values(failed_launches=attempts.c.failed_launches + 1, due_at=tx.now))


def mark_started(
    tx: Transaction, started: Collection[AttemptId], recorded: Mapping[AttemptId, Recorded]
) -> None:
    _change(tx, _CHANGE_LIVE, started, state=AttemptState.STARTED, started_at=tx.now, needs_log=True)
    _note_starts(tx, started, recorded)


def note_signs_of_life(tx: Transaction, asking: Sequence[AttemptId]) -> list[bool]:
    """Lock attempts that ask for their payload, note that they are running, and return which are live."""
    recorded = lock(tx, {attempt.run_id for attempt in asking})
    live = {attempt for attempt in asking if attempt in recorded and recorded[attempt].state in UNDER_WAY}
    _change(tx, _SIGN_OF_LIFE, live, now=tx.now, needs_log=True)
    return [attempt in live for attempt in asking]


SIGN_OF_LIFE: Operation[AttemptId, bool] = Operation(note_signs_of_life)


def set_failures(tx: Transaction, counts: Mapping[AttemptId, int]) -> None:
    _change_each(tx, _CHANGE_LIVE, {attempt: {"failures": count} for attempt, count in counts.items()})


def set_notes(tx: Transaction, notes: Mapping[AttemptId, tuple[str | None, Reason | None]]) -> None:
    """Record what each attempt is waiting for, with a reason if that is a problem."""
    changes = {
        attempt: {"note": text, "reason_code": reason, "condition_since": reason and tx.now}
        for attempt, (text, reason) in notes.items()
    }
    _change_each(tx, _CHANGE_LIVE, changes)


def note_images(tx: Transaction, started: Mapping[AttemptId, tuple[str, str]]) -> None:
    """Record the image with which each attempt has started, as its reference and its digest."""
    _change_each(tx, _CHANGE, {attempt: {"image_digest": digest} for attempt, (_, digest) in started.items()})
    for reference, digest in sorted(dict(started.values()).items()):
        upsert = tx.upsert(images).values(reference=reference, digest=digest)
        tx.execute(
            upsert.on_conflict_do_update(
                index_elements=["reference"], set_={"digest": digest}, where=images.c.digest != digest
            )
        )


def note_spans(tx: Transaction, spans: Mapping[AttemptId, str]) -> None:
    _change_each(tx, _CHANGE_LIVE, {attempt: {"spans": document} for attempt, document in spans.items()})


def mark_ended(
    tx: Transaction,
    keep_seconds: Mapping[AttemptId, float],
    recorded: Mapping[AttemptId, Recorded],
    usage: Mapping[AttemptId, Usage] | None = None,
    spans: Mapping[AttemptId, str] | None = None,
) -> None:
    """Free the attempts' capacity. Each Job is then kept for inspection for that many seconds."""
    ended = {"state": AttemptState.ENDED, "ended_at": tx.now}
    changes = {
        attempt: ended
        | dict.fromkeys(("due_at", "kept_until"), tx.now + seconds)
        | usage_values((usage or {}).get(attempt))
        | {"spans": (spans or {}).get(attempt, recorded[attempt].spans)}
        for attempt, seconds in keep_seconds.items()
    }
    _change_each(tx, _END, changes)
    for attempt, seconds in keep_seconds.items():
        tx.effects.may_admit_more = True
        tx.effects.shards_with_new_logs.add(recorded[attempt].shard)
        if not seconds:
            tx.effects.shards_to_clean_up.add(recorded[attempt].shard)


def store_job_results(tx: Transaction, results: Sequence[PendingResult]) -> None:
    changes = {
        each.attempt: {
            "outcome": each.outcome and job_results.encode(each.outcome),
            "result_due_at": each.due_at,
        }
        for each in results
    }
    _change_each(tx, _STORE_RESULT, changes)


def forget_job_results(tx: Transaction, which: Collection[AttemptId]) -> None:
    _change(tx, _CHANGE, which, result=None, result_due_at=None)


def keep_last_lines(tx: Transaction, last_lines: Mapping[AttemptId, str]) -> None:
    """Keep what a failed pod's status quotes of its log, in case the pod goes before the log is read."""
    _change_each(tx, _CHANGE, {attempt: {"log_tail": text} for attempt, text in last_lines.items()})


def store_logs(tx: Transaction, additions: Sequence[logs.Addition], limit: LogLimit) -> None:
    """Add to attempts' logs, and note which are now complete. This needs no lock."""
    logs.add(tx, additions, limit)
    _change(tx, _CHANGE, [each.attempt for each in additions if each.is_last], needs_log=False, log_tail=None)


def settle_marks(tx: Transaction, marked: Collection[AttemptId], refused: Collection[AttemptId]) -> None:
    """Record which Jobs have been marked as finished, or interrupted. This needs no lock.

    A Job that cannot be marked is deleted as soon as it ends, because a restored database would misread it.
    """
    _change(tx, _CHANGE, [*marked, *refused], untold_since=None)
    _change(tx, _CHANGE, refused, kept_until=tx.now)
    _change(tx, _CHANGE.where(attempts.c.state == AttemptState.ENDED), refused, due_at=tx.now)


def _note_starts(
    tx: Transaction, started: Collection[AttemptId], recorded: Mapping[AttemptId, Recorded]
) -> None:
    run_ids = [attempt.run_id for attempt in started]
    history.append(tx, EventKind.STARTED, run_ids, "The algorithm started.", unless_finished=True)
    telemetry.passed(tx, Step.START, [recorded[attempt].launched_at or tx.now for attempt in started])
    tx.effects.shards_with_new_logs.update(recorded[attempt].shard for attempt in started)


def _change(tx: Transaction, statement: sa.Update, which: Collection[AttemptId], **values: Any) -> None:
    _change_each(tx, statement, dict.fromkeys(which, values))


def _change_each(
    tx: Transaction, statement: sa.Update, changes: Mapping[AttemptId, Mapping[str, Any]]
) -> None:
    if changes:
        tx.execute(statement, [{**key_of(attempt), **values} for attempt, values in changes.items()])
