"""Deleting finished runs on request."""

import time
from collections.abc import Sequence

from nexus.access.rights import Caller
from nexus.runs.records import Run
from nexus.runtime.context import Context, Controller
from nexus.service.fleet.changes import changes_to_runs, of_others
from nexus.store.database import Transaction
from nexus.store.queries.fleet import changes
from nexus.store.queries.work import expiry
from nexus.store.transitions import delete
from nexus.store.transitions.attempts import remove

JOB_REMOVAL_SECONDS = 15
POLL_SECONDS = 0.1


def delete_runs(context: Context, caller: Caller, found: Sequence[Run]) -> dict[str, str]:
    """Return, for each that has to stay, the reason. A run that has just ended first loses its Job."""
    run_ids = [run.id for run in found]
    database, give_up_at = context.database, time.monotonic() + JOB_REMOVAL_SECONDS
    while database.read(expiry.any_has_job, run_ids) and time.monotonic() < give_up_at:
        context.write(remove.hasten_removal, run_ids)
        time.sleep(POLL_SECONDS)

    def apply(tx: Transaction) -> dict[str, str]:
        staying = delete.delete_runs(tx, run_ids)
        gone = of_others(caller, (run for run in found if run.id not in staying))
        changes.record(tx, *changes_to_runs(caller, "delete", gone))
        return staying

    staying = context.write(apply)
    context.notifier.notify(Controller.RETENTION)
    return staying
