"""What a running algorithm asks of Nexus and tells it: its payload and its outcome."""

import uuid
from functools import partial
from typing import IO

from nexus.access.rights import Caller
from nexus.errors import Forbidden, NotFound
from nexus.runs import outcomes
from nexus.runs.accounting.changes import FieldChange
from nexus.runs.jobs import LACK_OF_ROOM
from nexus.runs.outcomes import Outcome
from nexus.runs.records import AttemptId, Blob, Run, Usage
from nexus.runtime.context import Context
from nexus.service.fleet.changes import changes_to_runs
from nexus.store.database import Transaction
from nexus.store.objects import CHUNK_BYTES, MAX_INLINE_BYTES, discard
from nexus.store.queries import runs
from nexus.store.queries.fleet import changes
from nexus.store.transitions.attempts.observe import SIGN_OF_LIFE
from nexus.store.transitions.report import REPORT, Receipt, Report, report


def serve_payload(context: Context, run: Run, attempt: AttemptId | None) -> Blob:
    """Return the run's parameters, for one of its attempts or for the holder of a signed link."""
    if attempt:
        require_live(run, attempt)
        if run.stage.is_final:  # Its shard may have started it again before we could stop that.
            raise Forbidden(f"Run {run.id} has finished, so it gets its parameters no more.")
        # The dispatcher may be about to move the run, believing that no pod of it is running. Writing that
        # one is makes either this request or that move fail.
        seems_idle = run.attempt and (
            run.attempt.started_at is None or run.attempt.reason_code in LACK_OF_ROOM
        )
        if seems_idle and not context.writer.write(SIGN_OF_LIFE, attempt):
            raise attempt_has_ended(attempt)
    return context.database.read(runs.payload, run)


def serve_result(context: Context, run_id: str) -> Blob:
    if (result := context.database.read(runs.result, run_id)) is None:
        raise NotFound(f"Run {run_id} has no stored result.")
    return result


def receive_outcome(context: Context, run: Run, outcome: Outcome, reporter: AttemptId | None) -> None:
    receipt = context.writer.write(REPORT, Report(run.id, outcome, reporter))
    if reporter and receipt is Receipt.REFUSED:
        raise attempt_has_ended(reporter)


def receive_from_operator(context: Context, operator: Caller, run: Run, outcome: Outcome) -> None:
    def apply(tx: Transaction) -> None:
        if report(tx, [Report(run.id, outcome, None)]) == [Receipt.STORED] and operator.name:
            fields = [FieldChange("stage", run.stage, outcome.stage)]
            changes.record(tx, *changes_to_runs(operator, "report", [run], fields))

    context.write_together(apply)


def receive_result(
    context: Context,
    reporter: AttemptId,
    body: IO[bytes],
    size: int,
    content_type: str,
    usage: Usage | None = None,
) -> bool:
    """Return False if the run had finished already, in which case the body is dropped."""
    if size <= MAX_INLINE_BYTES:
        result = Blob(size, body=body.read(), content_type=content_type)
    else:
        # Each report gets a key of its own, so that a repeat cannot overwrite the result that was stored.
        key = f"{reporter.run_id}.result-{uuid.uuid4().hex[:12]}"
        context.objects.put(key, iter(partial(body.read, CHUNK_BYTES), b""))
        result = Blob(size, key=key, content_type=content_type)
    receipt = context.writer.write(
        REPORT, Report(reporter.run_id, outcomes.RESULT_STORED, reporter, result, usage)
    )
    if result.key and receipt is not Receipt.STORED:
        discard(context.objects, result.key)
    if receipt is Receipt.REFUSED:
        raise attempt_has_ended(reporter)
    return receipt is Receipt.STORED


def require_live(run: Run, attempt: AttemptId) -> None:
    if not run.is_live(attempt):
        raise attempt_has_ended(attempt)


def attempt_has_ended(attempt: AttemptId) -> Forbidden:
    return Forbidden(f"Attempt {attempt.number} of run {attempt.run_id} has ended.")
