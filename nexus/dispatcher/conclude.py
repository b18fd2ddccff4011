"""Conclude: end the runs whose Job's verdict has waited long enough for a report to beat it."""

from nexus.runtime.context import AT_ONCE, Context, Pause
from nexus.store.transitions import job_results

BATCH = 500
# A verdict that is stored meanwhile may be due before those that we know of.
MAX_PAUSE_SECONDS = 1


def conclude(context: Context) -> Pause:
    quarantine = context.quarantine
    earliest = context.database.read(job_results.earliest, BATCH + quarantine.size("conclude"))
    held = {run_id: due_at for run_id, due_at in earliest.items() if not quarantine.holds("conclude", run_id)}
    now = context.database.clock()
    if due := [run_id for run_id, due_at in held.items() if due_at <= now]:
        quarantine.handle(
            "conclude",
            due,
            str,
            lambda run_ids: context.announce(context.write(job_results.apply_due, run_ids)),
        )
        return AT_ONCE
    return min(min(held.values()) - now, MAX_PAUSE_SECONDS) if held else None
