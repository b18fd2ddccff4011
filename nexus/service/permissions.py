"""What a caller may do with a run that is stored."""

from nexus.access.rights import Caller, Role
from nexus.errors import Forbidden
from nexus.runs.records import Run
from nexus.store.database import Database
from nexus.store.queries.relations import lineage


def require_reading(database: Database, caller: Caller, run: Run) -> None:
    _require(database, caller, run, Role.VIEWER, "read")


def require_parenting(database: Database, caller: Caller, run: Run) -> None:
    """Require the right to add children to the run.

    Its attempt will see the child, and may take the child's result for one that it asked for.
    """
    _require_own(database, caller, run, "add children to")


def require_managing(database: Database, caller: Caller, run: Run) -> None:
    """Require the right to cancel or retry the run, or to change its tag or priority."""
    if caller.attempt and caller.attempt.run_id == run.id:
        raise Forbidden("An attempt's token cannot cancel or change its own run. Report an error instead.")
    _require_own(database, caller, run, "change")


def may_manage(database: Database, caller: Caller, run: Run) -> bool:
    try:
        require_managing(database, caller, run)
    except Forbidden:
        return False
    return True


def require_releasing(caller: Caller, run: Run) -> None:
    if not caller.holds(Role.OPERATOR, run.algorithm, run.queue):
        raise Forbidden(f"{caller} may not release run {run.id}.")


def require_reporting(caller: Caller, run: Run) -> None:
    if caller.attempt and caller.attempt.run_id != run.id:
        raise Forbidden(f"The token is for run {caller.attempt.run_id}, not {run.id}.")
    if not caller.attempt and not caller.holds(Role.OPERATOR, run.algorithm, run.queue):
        raise Forbidden(f"{caller} may not report on run {run.id}.")


def _require_own(database: Database, caller: Caller, run: Run, action: str) -> None:
    if caller.name == run.submitted_by:
        _require(database, caller, run, Role.SUBMITTER, action)
    else:
        _require(database, caller, run, Role.OPERATOR, f"{action} someone else's")


def _require(database: Database, caller: Caller, run: Run, role: Role, action: str) -> None:
    if caller.attempt:
        own = caller.attempt.run_id
        if run.id != own and not database.read(lineage.descends_from, run.id, own):
            raise Forbidden(f"The token is for run {own} and its descendants. Run {run.id} is neither.")
    elif not caller.holds(role, run.algorithm, run.queue):
        raise Forbidden(f"{caller} may not {action} run {run.id}.")
