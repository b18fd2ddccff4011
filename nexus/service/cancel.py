"""Cancel: the runs and their descendants end in one commit, and `clean_up` then stops their Jobs."""

from collections.abc import Sequence

from nexus.access.rights import ANYONE, Caller
from nexus.runs import outcomes
from nexus.runs.records import Run
from nexus.runs.stages import Propagation
from nexus.runtime.context import Context
from nexus.service.fleet.changes import changes_to_runs, of_others
from nexus.store.database import Transaction
from nexus.store.queries import runs
from nexus.store.queries.fleet import changes
from nexus.store.transitions.finish import finish


def cancel(
    context: Context,
    run_id: str,
    initiator: str,
    reason: str,
    propagation: Propagation,
    caller: Caller = ANYONE,
) -> None:
    """A run that has finished keeps its stage and its children, but any process of its own is stopped."""
    found = list(context.database.read(runs.get_many, [run_id]).values())
    cancel_all(context, caller, found, outcomes.cancelled(initiator, reason, caller.title), propagation)


def cancel_all(
    context: Context,
    caller: Caller,
    found: Sequence[Run],
    outcome: outcomes.Outcome,
    propagation: Propagation,
) -> None:
    def apply(tx: Transaction) -> None:
        ended = finish(tx, {run.id: outcome for run in found}, propagation)
        changes.record(
            tx,
            *changes_to_runs(caller, "cancel", of_others(caller, (run for run in found if run.id in ended))),
        )

    context.write(apply)
