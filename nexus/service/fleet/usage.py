"""Reports the resource-hours that runs have held."""

import math
from collections.abc import Sequence

from nexus.access.rights import Caller
from nexus.errors import InvalidRequest, suggest
from nexus.runs.accounting.usage import GROUPS, STEP_SECONDS, UsageReport, UsageRow, step_of
from nexus.runs.records import timestamp
from nexus.runtime.context import Context
from nexus.store.queries.fleet import usage

DEFAULT_SECONDS = 30 * 86_400


def usage_report(
    context: Context, reader: Caller, start: float | None, end: float | None, by: Sequence[str]
) -> UsageReport:
    """The period is widened to whole steps, and the report says what it became."""
    by = list(dict.fromkeys(by))
    for name in by:
        if name not in GROUPS:
            raise InvalidRequest(
                f"Usage is grouped by {', '.join(GROUPS)}, not '{name[:64]}'.{suggest(name, GROUPS)}"
            )
    now = context.database.clock()
    if start is not None and start >= (now if end is None else end):
        raise InvalidRequest("The period's start must come before its end.")
    last = step_of(now) + STEP_SECONDS if end is None else math.ceil(end / STEP_SECONDS) * STEP_SECONDS
    first = last - DEFAULT_SECONDS if start is None else step_of(start)
    sums = context.database.read(usage.between, first, last, by, reader)
    rows = []
    for key, seconds in sorted(sums.items()):
        pods, cpu, memory, gpus = (round(each / 3600, 6) for each in seconds)
        rows.append(UsageRow(pods, cpu, memory, gpus, **dict(zip(by, key, strict=True))))
    return UsageReport(timestamp(first), timestamp(last), by, rows)
