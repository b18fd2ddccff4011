"""A run's progress reports, and the stack of a function that is being executed."""

import uuid

import msgspec

from nexus.errors import Conflict, TooLarge
from nexus.runs.records import AttemptId, Run
from nexus.runs.reports import MAX_REPORT_BYTES, ProgressReport, Values
from nexus.runs.stages import AttemptState
from nexus.runtime.context import Context
from nexus.service.attempts.reports import attempt_has_ended
from nexus.store.queries import pools
from nexus.store.queries.outputs import reports
from nexus.store.transitions.pools import ask_for_stack
from nexus.store.transitions.progress import add_reports

PAGE = 1000


def receive_reports(
    context: Context, attempt: AttemptId, batch: list[Values], request_key: str | None
) -> None:
    if any(len(msgspec.json.encode(values)) > MAX_REPORT_BYTES for values in batch):
        raise TooLarge(f"A report may have {MAX_REPORT_BYTES:,} bytes.")
    if not context.write(add_reports, attempt, batch, request_key or uuid.uuid4().hex):
        raise attempt_has_ended(attempt)


def reports_of(context: Context, run: Run, after: int, sample: int | None) -> list[ProgressReport]:
    """A run that reuses a result has the reports of the run that made it."""
    read, run_id = context.database.read, run.memo_of or run.id
    return read(reports.sample, run_id, sample) if sample else read(reports.after, run_id, after, PAGE)


def runner_with_stack(context: Context, run: Run) -> str:
    if not context.configuration(run.configuration_id).spec.dispatch.function or run.runner_of:
        raise Conflict(f"Run {run.id} is not of a Python function, so Nexus cannot read its stack.")
    if not (run.attempt and run.attempt.runner_id and run.attempt.state is AttemptState.LEASED):
        raise Conflict(f"Run {run.id} is {run.stage}, and no runner is executing it.")
    return run.attempt.runner_id


def request_stack(context: Context, runner_id: str, run: Run) -> None:
    context.write(ask_for_stack, runner_id, run.id)


def stack_from(context: Context, runner_id: str) -> str | None:
    return context.database.read(pools.stack_from, runner_id)
