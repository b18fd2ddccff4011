import math
from collections import Counter

import sqlalchemy as sa

from nexus.access.rights import ANYONE
from nexus.store.queries.fleet import usage
from nexus.store.schema import attempts


def miscounted_usage(tx):
    """Return the queues whose reported pod-seconds are not what their stored attempts held."""
    held = Counter()
    for row in tx.execute(sa.select(attempts).where(attempts.c.runner_id.is_(None))):
        held[row.queue] += (row.replicas or 1) * sum(
            end - start for start, end in usage.periods_of(row, tx.now)
        )
    reported = {
        queue: sums[0] for (queue,), sums in usage.between(tx, 0, 2**31 - 1, ["queue"], ANYONE).items()
    }
    return [
        (queue, held[queue], reported.get(queue))
        for queue in held.keys() | reported.keys()
        if not math.isclose(held[queue], reported.get(queue, 0), abs_tol=0.001)
    ]
