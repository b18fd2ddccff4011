"""Keep the stored cache of a shard's nodes current, for whichever process places or explains runs."""

from collections.abc import Iterator

import structlog

from nexus.runtime.context import AT_ONCE, Context, Controller, Pause
from nexus.shards.protocol import NodeReport, Shard
from nexus.store.queries.fleet import nodes

log = structlog.get_logger()


class NodeCacheWriter:
    def __init__(self, context: Context, shard: Shard) -> None:
        self._context = context
        self._shard = shard
        self._reports: Iterator[NodeReport] | None = None

    def step(self) -> Pause:
        """Wait for the next report, and store it."""
        # If this step fails, the next starts again from a whole report.
        reports, self._reports = self._reports or self._shard.watch_nodes(), None
        if (report := next(reports, None)) is None:
            return None
        self.store(report)
        self._reports = reports
        return AT_ONCE

    def store(self, report: NodeReport) -> None:
        name = self._shard.terms.name
        if report.is_whole:
            self._context.write(nodes.replace, name, report.nodes, report.list_error)
        elif report.nodes:
            self._context.write(nodes.update, name, report.nodes)
        else:
            return
        if report.list_error:
            log.warning(
                "nodes_not_seen", shard=name, reason=report.list_error, effect="only --max-pending applies"
            )
        self._context.notifier.notify(Controller.SCHEDULE)
