"""Requeue by hand: stop a run with its grace, after which it waits in its queue again."""

from nexus.access.rights import Caller
from nexus.errors import Conflict
from nexus.runs.records import Run
from nexus.runs.stages import UNDER_WAY
from nexus.runtime.context import Context
from nexus.service.fleet.changes import changes_to_runs, of_others
from nexus.store.database import Transaction
from nexus.store.queries import runs
from nexus.store.queries.fleet import changes
from nexus.store.transitions.attempts.interrupt import Interruption, interrupt


def requeue(context: Context, caller: Caller, run: Run, reason: str | None) -> None:
    """The run need not be preemptible. One that is being stopped already is left to that."""
    cause = (
        "it was requeued"
        + (f" by {caller.title}" if caller.title else "")
        + (f" ({reason})" if reason else "")
    )
    grace = context.configuration(run.configuration_id).grace_seconds

    def apply(tx: Transaction) -> Run | None:
        """Return the run as it now is, unless it has been interrupted."""
        if run.attempt and interrupt(tx, [Interruption(run.attempt.id, cause, grace)]):
            changes.record(tx, *changes_to_runs(caller, "requeue", of_others(caller, [run])))
            return None
        return runs.get(tx, run.id) or run

    if (refused := context.write(apply)) and (why := _why_not(refused)):
        raise Conflict(f"Run {run.id} cannot be requeued: {why}.")


def _why_not(run: Run) -> str | None:
    attempt = run.attempt
    if run.runner_of:
        return "it is a runner. Requeue the run that it executes"
    if run.stage.is_final:
        return f"it has ended {run.stage}. To run it again, retry it"
    if attempt is None or run.lane or run.gated_lane:
        return "it is waiting already"
    if attempt.result_due_at is not None or attempt.state not in UNDER_WAY:
        return "its Job has just ended"
    return None if attempt.interruption else "its Job is only just being created. Try again in a moment"
