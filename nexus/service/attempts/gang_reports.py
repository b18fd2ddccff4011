"""Hold a gang's report back until its shard has had the time to tell us of a lost member.

The member that reports may be reacting to that loss, with an error or with a part of the result.
"""

import asyncio

from nexus.errors import Unavailable
from nexus.runs.records import AttemptId
from nexus.runtime.context import Context
from nexus.store.database import Transaction
from nexus.store.queries import attempts
from nexus.store.queries.fleet import shards

NEWS_SECONDS = 3  # A live worker renews its leases within this time.
MAX_WAITS = 5


async def await_news(context: Context, attempt: AttemptId) -> None:
    def watched_until(tx: Transaction) -> float | None:
        recorded = attempts.of_runs(tx, [attempt.run_id]).get(attempt)
        return shards.watched_until(tx, recorded.shard) if recorded else None

    before = await asyncio.to_thread(context.database.read, watched_until)
    for _ in range(MAX_WAITS):
        await asyncio.sleep(NEWS_SECONDS)
        after = await asyncio.to_thread(context.database.read, watched_until)
        if before and after and after > before:
            return
        before = after
    raise Unavailable(
        "No worker is watching the gang's shard, so its report cannot be taken yet. Send it again."
    )
