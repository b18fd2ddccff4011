"""Deleting finished runs on request."""

import time
from collections.abc import Sequence

from nexus.runtime.context import Context, Controller
from nexus.store.queries.work import expiry
from nexus.store.transitions import delete, remove

JOB_REMOVAL_SECONDS = 15
POLL_SECONDS = 0.1


def delete_runs(context: Context, run_ids: Sequence[str]) -> dict[str, str]:
    """Return, for each that has to stay, the reason. A run that has just ended first loses its Job."""
    database, give_up_at = context.database, time.monotonic() + JOB_REMOVAL_SECONDS
    while database.read(expiry.any_has_job, run_ids) and time.monotonic() < give_up_at:
        context.write(remove.hasten_removal, run_ids)
        time.sleep(POLL_SECONDS)
    staying = context.write(delete.delete_runs, run_ids)
    context.notifier.notify(Controller.RETENTION)
    return staying
