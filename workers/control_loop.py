"""A step that is repeated for as long as a process holds a duty."""

import math
import threading
import time
from collections.abc import Callable
from typing import Self

import structlog

from nexus import metrics
from nexus.errors import Unavailable
from nexus.runtime.context import Pause
from nexus.store.queries.fleet.leases import LeaseLost

log = structlog.get_logger()

# How long a step rests when nobody nudges it. This is what mends a lost nudge.
REST_SECONDS = 2.0
# Longer than any step takes, even when each of its calls times out.
STALL_SECONDS = 120.0
FAILING_SECONDS = 15.0
SUMMONS_SECONDS = 0.5


class ControlLoop:
    """Steps never overlap, and all the nudges that come during one lead to one more.

    When a step is due, `summon` may have another thread call `perform`. If it returns False, or nobody
    comes in time, the routine's own thread does. A nudge waits until the last step is `gap` seconds old.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], Pause],
        rest: Callable[[], float] = lambda: REST_SECONDS,
        summon: Callable[[], bool] = lambda: False,
        gap: float = 0,
    ) -> None:
        self.name = name
        self.succeeded_at = time.monotonic()
        self._step = step
        self._rest = rest
        self._summon = summon
        self._gap = gap
        self._gap_ends_at = 0.0
        self._has_summoned = False
        self._changed = threading.Condition()
        self._due_at = 0.0
        self._busy_since: float | None = None
        self._stopped = False
        self._last_step_failed = False
        self._last_step_raised = False

    @property
    def is_stalled(self) -> bool:
        busy_since = self._busy_since
        return busy_since is not None and time.monotonic() - busy_since > STALL_SECONDS

    @property
    def is_failing(self) -> bool:
        return self._last_step_failed and time.monotonic() - self.succeeded_at > FAILING_SECONDS

    @property
    def is_broken(self) -> bool:
        """It keeps failing, and not because a service is down."""
        return self.is_failing and self._last_step_raised

    def start(self) -> Self:
        threading.Thread(target=self._keep_time, name=self.name, daemon=True).start()
        return self

    def wake(self) -> None:
        """Make a step due."""
        with self._changed:
            self._due_at = min(self._due_at, self._gap_ends_at)
            self._changed.notify_all()

    def perform(self) -> None:
        """Take a step in this thread, unless another is at it."""
        with self._changed:
            # Within the gap, the routine's own thread takes the step later, and summons nobody for it.
            self._due_at, self._has_summoned = min(self._due_at, self._gap_ends_at), True
            if self._busy_since is not None:
                return
            self._busy_since = time.monotonic()
        while self._begin_step():
            pause = self._try_step()
            with self._changed:
                self._due_at = min(self._due_at, time.monotonic() + pause)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def join(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._busy_since is None, deadline - time.monotonic())

    def _begin_step(self) -> bool:
        with self._changed:
            if self._stopped or self._due_at > time.monotonic():
                self._busy_since = None
                self._changed.notify_all()
                return False
            self._due_at, self._busy_since, self._has_summoned = math.inf, time.monotonic(), False
            self._gap_ends_at = self._busy_since + self._gap
            return True

    def _try_step(self) -> float:
        try:
            pause = self._step()
        except (Unavailable, LeaseLost):
            # The first is logged where it arises, and the crew sees to the other.
            self._note_failure(is_outage=True)
            return REST_SECONDS / 2
        except Exception:
            self._note_failure(is_outage=False)
            if not self._stopped:
                log.exception("duty_failed", controller=self.name)
            return REST_SECONDS
        self.succeeded_at, self._last_step_failed = time.monotonic(), False
        return self._rest() if pause is None else pause

    def _note_failure(self, *, is_outage: bool) -> None:
        self._last_step_failed, self._last_step_raised = True, not is_outage
        metrics.FAILED_STEPS.labels(self.name).inc()

    def _keep_time(self) -> None:
        while True:
            with self._changed:
                while not self._stopped and (self._busy_since is not None or self._due_at > time.monotonic()):
                    self._changed.wait(
                        None if self._busy_since is not None else self._due_at - time.monotonic()
                    )
                if self._stopped:
                    return
                if not self._has_summoned and self._summon():
                    self._has_summoned, self._due_at = True, time.monotonic() + SUMMONS_SECONDS
                    continue
            self.perform()
