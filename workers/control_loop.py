"""A control loop repeats one controller's step: when it is woken, and after a rest."""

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
from nexus.workers.threads import ElasticExecutor, Timers

log = structlog.get_logger()

# A loop that nobody wakes takes its next step after this long, which makes up for a lost notification.
REST_SECONDS = 2.0
# This is longer than any step takes, even when each of its calls times out.
STALL_SECONDS = 120.0
FAILING_SECONDS = 15.0

_TIMERS, _THREADS = Timers(), ElasticExecutor("control loop")


class ControlLoop:
    """Steps never overlap, and all the wake-ups that come during one step lead to one more.

    A wake-up is served no sooner than `gap` seconds after the last step began.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], Pause],
        rest: Callable[[], float] = lambda: REST_SECONDS,
        gap: float = 0,
    ) -> None:
        self.name = name
        self.succeeded_at = time.monotonic()
        self._step = step
        self._rest = rest
        self._gap = gap
        self._gap_ends_at = 0.0
        self._changed = threading.Condition()
        self._due_at = 0.0
        self._timer_at = math.inf
        self._busy_since: float | None = None
        self._is_started = self._is_stopped = False
        self._failing_since: float | None = None
        self._last_step_raised = False

    @property
    def is_stalled(self) -> bool:
        busy_since = self._busy_since
        return busy_since is not None and time.monotonic() - busy_since > STALL_SECONDS

    @property
    def is_failing(self) -> bool:
        failing_since = self._failing_since
        return failing_since is not None and time.monotonic() - failing_since > FAILING_SECONDS

    @property
    def is_broken(self) -> bool:
        """Whether the loop keeps failing for another reason than that a service is down."""
        return self.is_failing and self._last_step_raised

    def start(self) -> Self:
        with self._changed:
            self._is_started = True
            self._arrange_step()
        return self

    def wake(self) -> None:
        with self._changed:
            self._due_at = min(self._due_at, self._gap_ends_at)
            self._arrange_step()

    def perform(self) -> None:
        """Like `wake`, but take the step in the calling thread if it can be taken now."""
        with self._changed:
            self._due_at = min(self._due_at, self._gap_ends_at)
            if self._busy_since is not None:
                return
            self._busy_since = time.monotonic()
        self._take_due_steps()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True

    def join(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._busy_since is None, deadline - time.monotonic())

    def _arrange_step(self) -> None:
        """The caller holds the lock."""
        if not self._is_started or self._is_stopped or self._busy_since is not None:
            return
        if self._due_at <= time.monotonic():
            self._busy_since = time.monotonic()
            _THREADS.submit(self._take_due_steps)
        elif self._due_at < self._timer_at:
            self._timer_at = self._due_at
            _TIMERS.call_at(self._timer_at, self._on_timer)

    def _on_timer(self) -> None:
        with self._changed:
            if self._timer_at <= time.monotonic():
                self._timer_at = math.inf
            self._arrange_step()

    def _take_due_steps(self) -> None:
        while self._begin_step():
            pause = self._try_step()
            with self._changed:
                self._due_at = min(self._due_at, time.monotonic() + pause)

    def _begin_step(self) -> bool:
        with self._changed:
            if self._is_stopped or self._due_at > time.monotonic():
                self._busy_since = None
                self._changed.notify_all()
                self._arrange_step()
                return False
            self._due_at, self._busy_since = math.inf, time.monotonic()
            self._gap_ends_at = self._busy_since + self._gap
            return True

    def _try_step(self) -> float:
        try:
            pause = self._step()
        except (Unavailable, LeaseLost):
            # An outage is logged where it arises, and the lease manager deals with a lost lease.
            self._note_failure(is_outage=True)
            return REST_SECONDS / 2
        except Exception:
            self._note_failure(is_outage=False)
            if not self._is_stopped:
                log.exception("duty_failed", duty=self.name)
            return REST_SECONDS
        self.succeeded_at, self._failing_since = time.monotonic(), None
        return self._rest() if pause is None else pause

    def _note_failure(self, *, is_outage: bool) -> None:
        self._failing_since, self._last_step_raised = self._failing_since or self._busy_since, not is_outage
        metrics.FAILED_STEPS.labels(self.name).inc()
