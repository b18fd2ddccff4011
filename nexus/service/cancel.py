"""Cancel: the runs and their descendants end in one commit, and `clean_up` then stops their Jobs."""

from collections.abc import Sequence

from nexus.runs import outcomes
from nexus.runs.stages import Propagation
from nexus.runtime.context import Context
from nexus.store.transitions.finish import finish


def cancel(
    context: Context,
    run_id: str,
    initiator: str,
    reason: str,
    propagation: Propagation,
    caller: str | None = None,
) -> None:
    """A run that has finished keeps its stage and its children, but any process of its own is stopped."""
    cancel_all(context, [run_id], outcomes.cancelled(initiator, reason, caller), propagation)


def cancel_all(
    context: Context, run_ids: Sequence[str], outcome: outcomes.Outcome, propagation: Propagation
) -> None:
    context.write(finish, dict.fromkeys(run_ids, outcome), propagation)
