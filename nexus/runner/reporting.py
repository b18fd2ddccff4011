"""Sends a run's progress and metrics from a thread, so that reporting never holds up the work."""

from __future__ import annotations

import atexit
import json
import math
import os
import sys
import threading
from contextlib import suppress
from functools import cache

from . import identity
from .calls import Refused, call_patiently
from .data.results import as_json
from .variables import attempt_url

GATHER_SECONDS = 0.2
MAX_BATCH = 1000
MAX_NAMES, MAX_NAME_LENGTH = 100, 200
MAX_UNSENT = 20_000
MAX_REPORT_BYTES = 8 << 10


def add(values: dict[str, object]) -> None:
    plain = json.loads(as_json(values), parse_constant=str)  # JSON has no NaN, so it goes as that word.
    if len((line := json.dumps(plain, ensure_ascii=False)).encode()) > MAX_REPORT_BYTES:
        raise ValueError(f"A report may have {MAX_REPORT_BYTES:,} bytes. Return larger things in the result.")
    if len(values) > MAX_NAMES or max(map(len, values), default=0) > MAX_NAME_LENGTH:
        raise ValueError(f"A report may have {MAX_NAMES} names, of up to {MAX_NAME_LENGTH} characters.")
    identity.refresh()
    _sender(os.getpid()).add(attempt_url(), line)
    if (
        processes := sys.modules.get("multiprocessing")
    ) and processes.current_process().name != "MainProcess":
        flush()  # Nothing tells a pool's worker that the run is about to end.


def flush() -> None:
    if _sender.cache_info().currsize:
        _sender(os.getpid()).flush()


class _Sender:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._unsent: list[tuple[str, str]] = []
        self._is_sending = self._is_hurried = False
        threading.Thread(target=self._send_for_ever, name="reports", daemon=True).start()

    def add(self, url: str, line: str) -> None:
        with self._changed:
            if len(self._unsent) >= MAX_UNSENT:  # The server would thin so many out too.
                del self._unsent[::2]
            self._unsent.append((url, line))
            if len(self._unsent) in (1, MAX_BATCH):
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._is_hurried = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not (self._unsent or self._is_sending))
            self._is_hurried = False

    def _send_for_ever(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent)
                url = self._unsent[0][0]
                count = next((n for n, each in enumerate(self._unsent) if each[0] != url), math.inf)
                lines = [line for _, line in self._unsent[: int(min(count, MAX_BATCH))]]
                del self._unsent[: len(lines)]
                self._is_sending = True
            with suppress(Refused, OSError):  # The attempt has ended, or is about to.
                call_patiently(
                    "POST", f"{url}/reports?key={os.urandom(8).hex()}", f"[{','.join(lines)}]".encode()
                )
            with self._changed:
                self._is_sending = False
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: self._is_hurried or len(self._unsent) >= MAX_BATCH, GATHER_SECONDS
                )


@cache
def _sender(process_id: int) -> _Sender:
    """Return the process's sender. A forked process has no threads, so it needs its own."""
    return _Sender()


atexit.register(flush)
