"""The PostgreSQL connection. This module is imported only for PostgreSQL, whose driver is optional."""

from typing import Any

import psycopg
from psycopg.pq import TransactionStatus


class ImpatientConnection(psycopg.Connection[Any]):
    """A connection that gives up on a frozen server.

    The server's host still acknowledges packets, so no TCP timeout would fire.
    """

    answer_seconds: float | None = None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, self.answer_seconds if timeout is None else timeout)
        except psycopg.OperationalError:
            if self.pgconn.transaction_status == TransactionStatus.ACTIVE:  # The server still owes an answer.
                self.pgconn.finish()
            raise
