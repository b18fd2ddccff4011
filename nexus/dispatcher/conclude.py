"""Conclude: finish runs with their Jobs' results, once those have waited long enough for a late report."""

from nexus.runtime.context import AT_ONCE, Context, Pause
from nexus.store.queries.work import job_results
from nexus.store.transitions.finish import apply_job_results

BATCH = 500
# A result that is stored meanwhile may be due before those that we know of.
MAX_PAUSE_SECONDS = 1


def conclude(context: Context) -> Pause:
    quarantine = context.quarantine
    earliest = context.database.read(job_results.earliest, BATCH + quarantine.size("conclude"))
    pending = {
        run_id: due_at for run_id, due_at in earliest.items() if not quarantine.holds("conclude", run_id)
    }
    now = context.database.clock()
    if due := [run_id for run_id, due_at in pending.items() if due_at <= now]:
        quarantine.handle("conclude", due, str, lambda run_ids: context.write(apply_job_results, run_ids))
        return AT_ONCE
    return min(min(pending.values()) - now, MAX_PAUSE_SECONDS) if pending else None
