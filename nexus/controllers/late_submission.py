"""Late submission: wake a shard's controllers for work whose notification was lost, or whose time has come.

This is the one poll for all the shards of a process. Their own controllers rest until they are woken.
"""

from collections.abc import Sequence

from nexus.runtime.context import Context, Controller
from nexus.store.queries.work.shards import due_work


def wake_for_due_work(context: Context, shards: Sequence[str]) -> None:
    for work in context.database.read(due_work, shards) if shards else ():
        for controller, is_due in (
            (Controller.LAUNCH, work.has_launches),
            (Controller.CLEAN_UP, work.has_clean_up),
            (Controller.LOGS, work.has_logs),
        ):
            if is_due:
                context.notifier.notify(controller, work.shard)
