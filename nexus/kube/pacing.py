"""Paces the calls to one API server, with a steady limit and a pause for all callers when it fails."""

import threading
import time

FIRST_PAUSE_SECONDS = 0.1
MAX_PAUSE_SECONDS = 2


class Pace:
    """A rate limiter. After a quiet spell, one second's worth of calls may go at once."""

    def __init__(self, calls_per_second: float) -> None:
        self._gap = 1 / calls_per_second
        self._lock = threading.Lock()
        self._next_call_at = 0.0
        self._resume_at = 0.0
        self._pause = 0.0
        self.reason = ""  # This says why calls are paused.

    def await_turn(self, patience: float) -> bool:
        """Wait until a call may be made.

        Return False at once if a pause has longer than `patience` to run.
        """
        with self._lock:
            now = time.monotonic()
            if self._resume_at - now > patience:
                return False
            turn = max(self._next_call_at, now - 1 + self._gap, self._resume_at)
            self._next_call_at = turn + self._gap
        if turn > now:
            time.sleep(turn - now)
        # A pause may have begun while we slept.
        return time.monotonic() >= self._resume_at or self.await_turn(patience - max(0, turn - now))

    def back_off(self, reason: str, retry_after: float) -> None:
        with self._lock:
            now = time.monotonic()
            if now >= self._resume_at:  # Calls that were under way together count as one failure.
                self._pause = min(self._pause * 2 or FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
                self._resume_at = now + self._pause
            self._resume_at = max(self._resume_at, now + retry_after)
            self.reason = reason

    def note_answer(self) -> None:
        self._pause = 0
