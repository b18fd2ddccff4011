"""What an algorithm tells us. A report ends the run, but not the attempt: its process may go on."""

import uuid
from functools import partial
from typing import IO

from nexus.errors import Forbidden
from nexus.runs.outcomes import Outcome
from nexus.runs.records import AttemptId, Blob, Run
from nexus.runtime.context import Context
from nexus.store.database import Transaction
from nexus.store.objects import CHUNK_BYTES, MAX_INLINE_BYTES, discard
from nexus.store.queries import runs
from nexus.store.transitions import attempts, endings, reported


def attempt_has_ended(attempt: AttemptId) -> Forbidden:
    return Forbidden(f"Attempt {attempt.number} of run {attempt.run_id} has ended.")


def receive_outcome(context: Context, run: Run, outcome: Outcome, reporter: AttemptId | None) -> None:
    def record(tx: Transaction) -> endings.Endings:
        recorded = {reporter: _require_may_report(tx, reporter)} if reporter else attempts.lock(tx, [run.id])
        ended = endings.finish(tx, {run.id: outcome})
        if recorded:
            _note_report(tx, max(recorded), recorded[max(recorded)], ended, is_own=bool(reporter))
        return ended

    context.announce(context.database.write(record))


def receive_result(
    context: Context, reporter: AttemptId, body: IO[bytes], size: int, content_type: str
) -> bool:
    """Return False if the run had finished already, in which case the body is dropped."""
    if size <= MAX_INLINE_BYTES:
        result = Blob(size, body=body.read(), content_type=content_type)
    else:
        # A key of its own, so that a repeated report cannot overwrite the one that won.
        key = f"{reporter.run_id}.result-{uuid.uuid4().hex[:12]}"
        context.objects.put(key, iter(partial(body.read, CHUNK_BYTES), b""))
        result = Blob(size, key=key, content_type=content_type)

    def record(tx: Transaction) -> tuple[endings.Endings, bool]:
        if runs.result(tx, reporter.run_id) == result:  # The reply to our own commit was lost.
            return endings.Endings([reporter.run_id]), True
        recorded = _require_may_report(tx, reporter)
        ended = endings.finish_with_result(tx, reporter.run_id, result)
        _note_report(tx, reporter, recorded, ended, is_own=True)
        return ended, bool(ended.run_ids)

    try:
        ended, is_stored = context.database.write(record)
    except Forbidden:
        _drop(context, result)
        raise
    if not is_stored:
        _drop(context, result)
    context.announce(ended)
    return is_stored


def _require_may_report(tx: Transaction, attempt: AttemptId) -> attempts.Recorded:
    recorded = attempts.lock(tx, [attempt.run_id]).get(attempt)
    if recorded is None or not recorded.may_report:
        raise attempt_has_ended(attempt)
    return recorded


def _note_report(
    tx: Transaction, attempt: AttemptId, recorded: attempts.Recorded, ended: endings.Endings, *, is_own: bool
) -> None:
    if ended.run_ids:
        reported.note(tx, attempt, is_own=is_own)
        ended.shards_to_clean_up.add(recorded.shard)


def _drop(context: Context, result: Blob) -> None:
    if result.key:
        discard(context.objects, result.key)
