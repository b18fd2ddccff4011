"""Late submission: hand back to the launchers whatever a dead or stalled one had claimed.

The create is then repeated. If the first got through, the repeat meets that Job and adopts it.
"""

import structlog

from nexus.pipeline.context import Context, Duty
from nexus.store import launches

log = structlog.get_logger()


def take_over(context: Context, dead_holder: str | None = None) -> None:
    """The claims of a holder known to be dead need not run out first."""
    for shard in context.database.write(launches.void_claims, dead_holder):
        log.info("launches_taken_over", shard=shard)
        context.signals.nudge(Duty.LAUNCH, shard)
