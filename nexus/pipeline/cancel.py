"""Cancel: the run and its descendants end in one commit, and `clean_up` then stops their Jobs."""

from nexus.pipeline.context import Context
from nexus.runs import outcomes
from nexus.runs.stages import Propagation
from nexus.store import endings


def cancel(context: Context, run_id: str, initiator: str, reason: str, propagation: Propagation) -> None:
    """Does nothing to a run that has finished, nor to its children."""
    outcome = outcomes.cancelled(initiator, reason)
    context.announce(context.database.write(endings.finish, {run_id: outcome}, propagation))
