"""Adds ended attempts to the sums of usage, so that a report has few attempts left to count."""

from nexus.runtime.context import Context, Pause
from nexus.store.transitions.attempts.meter import meter_ended, runs_to_meter

BATCH = 500
BREATH_SECONDS = 0.05  # This pause lets SQLite's other writers in between batches.
REST_SECONDS = 10


def meter(context: Context) -> Pause:
    quarantine = context.quarantine
    due = context.database.read(runs_to_meter, BATCH + quarantine.size("meter"))
    done = quarantine.handle("meter", due, str, lambda some: context.write(meter_ended, some))
    return BREATH_SECONDS if len(done) > BATCH // 2 else REST_SECONDS
