"""Cancel: the run and its descendants end in one commit, and `clean_up` then stops their Jobs."""

from nexus.pipeline.context import Context
from nexus.runs import outcomes
from nexus.runs.stages import Propagation
from nexus.store import endings


def cancel(
    context: Context,
    run_id: str,
    initiator: str,
    reason: str,
    propagation: Propagation,
    caller: str | None = None,
) -> None:
    """A run that has finished keeps its stage and its children, but any process of its own is stopped."""
    outcome = outcomes.cancelled(initiator, reason, caller)
    context.announce(context.database.write(endings.finish, {run_id: outcome}, propagation))
