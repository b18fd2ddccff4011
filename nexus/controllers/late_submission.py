"""Late submission: hand back to the launchers whatever a dead or stalled one had claimed.

The create is then repeated. If the first got through, the repeat meets that Job and adopts it.
"""

import structlog

from nexus.runtime.context import Context, Controller
from nexus.store.transitions import launches

log = structlog.get_logger()


def take_over(context: Context, shard: str | None = None) -> None:
    """A shard's new holder names it: the last one is fenced off, so its claims need not run out first."""
    for concerned in context.write(launches.void_claims, shard):
        log.info("launches_taken_over", shard=concerned)
        context.notifier.notify(Controller.LAUNCH, concerned)
