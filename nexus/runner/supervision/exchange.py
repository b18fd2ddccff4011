"""The runner's side of the exchange: what it has yet to tell the server, and one call at a time."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from typing import Any

from ..calls import RETRY_SECONDS, Connection

# Escaped as JSON, this much stays well within the server's limit on a request.
MAX_UNSENT_BYTES = 1 << 20
MAX_RETRY_SECONDS = 2


class Call(threading.Thread):
    """One exchange. It has a thread, so that the function goes on while the server answers."""

    def __init__(self, connection: Connection, request: dict[str, Any], wake_up: int) -> None:
        super().__init__(daemon=True)
        self.request = request
        self.outcome: dict[str, Any] | Exception | None = None
        self.is_abandoned = False
        self._connection = connection
        self._wake_up = wake_up

    def run(self) -> None:
        try:
            body, _ = self._connection.call(
                "POST", json.dumps(self.request).encode(), wait=self.request["wait"]
            )
            self.outcome = json.loads(body)
        except Exception as error:
            self.outcome = error
        if self.is_abandoned:
            self._connection.close()
        else:
            os.write(self._wake_up, b"\0")


class Exchanger:
    """Makes the exchanges. Reports and logs are sent again until the server has answered for them."""

    def __init__(self, url: str, wake_up: int) -> None:
        self.call: Call | None = None
        self.has_news = False  # There is something that no call so far has carried.
        self.sent_at = self.resume_at = 0.0
        self.failing_since: float | None = None
        self.was_heard = False
        self._url = url
        self._wake_up = wake_up
        self._connection = Connection(url)
        self._sequence = 0
        self._reports: list[dict[str, Any]] = []
        self._logs: list[dict[str, Any]] = []
        self._bytes = self._bytes_in_call = 0

    @property
    def is_full(self) -> bool:
        return self._bytes >= MAX_UNSENT_BYTES

    @property
    def owes_server(self) -> bool:
        return bool(self._reports or self._logs)

    def add_report(self, report: dict[str, Any], size: int) -> None:
        self._reports.append(report)
        self._bytes += size
        self.has_news = True

    def add_log(self, piece: dict[str, Any], size: int) -> None:
        self._logs.append(piece)
        self._bytes += size
        self.has_news = True

    def send(self, **fields: object) -> None:
        """Start a call. One that is still waiting is abandoned, and its successor's number voids it."""
        if self.call:
            self.call.is_abandoned = True
            self._connection.interrupt()
            self._connection = Connection(self._url)
        self._sequence += 1
        request = {"sequence": self._sequence, "reports": self._reports[:], "logs": self._logs[:], **fields}
        self.has_news, self.sent_at, self._bytes_in_call = False, time.monotonic(), self._bytes
        self.call = Call(self._connection, request, self._wake_up)
        self.call.start()

    def receive(self) -> dict[str, Any] | None:
        """Return the reply, if one has come. Raise `Refused` if the server wants no more of this runner."""
        if not (call := self.call) or (outcome := call.outcome) is None:
            return None
        self.call, now = None, time.monotonic()
        if isinstance(outcome, (OSError, ValueError)):
            if self.failing_since is None:
                print(f"The server cannot be reached, and is tried again: {outcome}", file=sys.stderr)
                self.failing_since = now
            pause = min(MAX_RETRY_SECONDS, RETRY_SECONDS / 5 + (now - self.failing_since) / 10)
            self.has_news, self.resume_at = True, now + pause
            return None
        if isinstance(outcome, Exception):
            raise outcome
        del self._reports[: len(call.request["reports"])], self._logs[: len(call.request["logs"])]
        self._bytes -= self._bytes_in_call
        self.failing_since, self.was_heard = None, True
        return outcome
