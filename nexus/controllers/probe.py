"""Probe: ask a cluster now and then whether it would create a Job, so that it shows before a run meets it."""

import structlog

from nexus.runtime.context import Context, Controller, Pause
from nexus.shards.protocol import Shard
from nexus.store.queries.fleet import shards as shard_queries

log = structlog.get_logger()

PROBE_SECONDS = 10


class Prober:
    def __init__(self, context: Context, shard: Shard) -> None:
        self._context = context
        self._shard = shard
        self._refusal: str | None = None

    def step(self) -> Pause:
        refusal, name = self._shard.refusal(), self._shard.terms.name
        if refusal != self._refusal:
            self._context.write(shard_queries.set_refusal, name, refusal)
            if refusal:
                log.warning("shard_refuses_jobs", shard=name, reason=refusal)
            else:
                log.info("shard_accepts_jobs", shard=name)
            self._refusal = refusal
            self._context.notifier.notify(Controller.SCHEDULE)
        return PROBE_SECONDS
