"""One run while the child executes it, and how many runs are worth fetching ahead."""

from __future__ import annotations

import codecs
import math
import time
from typing import Any

from .exchange import Exchanger

MAX_WORD_BYTES = 16 << 10
BATCH_SECONDS = 1  # A runner fetches ahead about this much work.
MAX_AHEAD = 1000
STREAK_AFTER_OUTLIER = 10
MIN_SLOW_SECONDS, MAX_SLOW_SECONDS = 0.1, 0.4


class Execution:
    def __init__(self, run: dict[str, Any], exchanger: Exchanger) -> None:
        self.run = run
        self.began_at = time.monotonic()
        self.deadline = self.began_at + (run.get("deadlineSeconds") or math.inf)
        self.is_overdue = False
        self.kill_at: float | None = None  # Once the run has been asked to stop, its grace ends then.
        self._exchanger = exchanger
        self._unsent = b""
        self._offset = 0

    def allow(self, seconds: float | None) -> None:
        self.deadline = time.monotonic() + (seconds or math.inf)

    def write(self, output: bytes) -> None:
        """Pass output on, up to its last space or line break. The server blanks tokens, if they are whole."""
        self._unsent += output
        end = max(map(self._unsent.rfind, b" \n\r")) + 1
        self._send(end if len(self._unsent) - end < MAX_WORD_BYTES else len(self._unsent), is_last=False)

    def close(self) -> None:
        if self._unsent:
            self._send(len(self._unsent), is_last=True)

    def _send(self, end: int, *, is_last: bool) -> None:
        text, used = codecs.utf_8_decode(self._unsent[:end], "replace", is_last)
        if text:
            piece = {
                "id": self.run["id"],
                "attempt": self.run["attempt"],
                "offset": self._offset,
                "text": text,
            }
            self._exchanger.add_log(piece, used + 100)
            self._offset, self._unsent = self._offset + len(text), self._unsent[used:]


class Pace:
    """How long recent runs have taken.

    The next runs may be far slower. So the number to fetch ahead starts from nothing after a pause or a slow
    run, and grows only with the number of fast runs since. One slow run among many fast ones counts less.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._streak = 0

    @property
    def ahead(self) -> int:
        return int(min(MAX_AHEAD, 3 * self._streak, BATCH_SECONDS / (self._seconds or 1)))

    @property
    def slow_seconds(self) -> float:
        """A run that takes longer than this is unlike the recent ones."""
        return min(max(MIN_SLOW_SECONDS, 5 * self._seconds), MAX_SLOW_SECONDS)

    def is_held_up(self, seconds: float, *, others_have_work: bool) -> bool:
        """Return whether the runs behind one that has taken this long should go back to their pool.

        That costs each of them an attempt, and gains little while other runners are busy anyway.
        """
        return seconds > (MAX_SLOW_SECONDS if others_have_work else self.slow_seconds)

    def note(self, seconds: float) -> None:
        is_slow = seconds > self.slow_seconds
        if is_slow and self._streak > 2 * STREAK_AFTER_OUTLIER:
            self._streak = STREAK_AFTER_OUTLIER
            return
        self._streak = 0 if is_slow else self._streak + 1
        self._seconds += (min(seconds, BATCH_SECONDS) - self._seconds) / min(max(self._streak, 1), 50)

    def forget(self) -> None:
        self._streak = 0
