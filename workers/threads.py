"""Timers and threads that all control loops of a process share, so that an idle loop has no thread."""

import heapq
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

import structlog

log = structlog.get_logger()

P = ParamSpec("P")
T = TypeVar("T")

IDLE_SECONDS = 10


class ElasticExecutor(Executor):
    """A pool whose threads end when they are idle. Those of `ThreadPoolExecutor` stay for good."""

    def __init__(self, name: str, max_threads: float = math.inf) -> None:
        self._name = name
        self._max_threads = max_threads
        self._changed = threading.Condition()
        self._queue: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads = self._idle = 0
        self._is_closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self._is_closed:
                raise RuntimeError(f"The threads for {self._name} have been shut down.")
            self._queue.append((future, partial(fn, *args, **kwargs)))
            if len(self._queue) <= self._idle:
                self._changed.notify()
            elif self._threads < self._max_threads:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._threads += 1
        return future

    def close(self) -> None:
        """Cancel the calls that have not begun. The others are not waited for."""
        with self._changed:
            self._is_closed = True
            while self._queue:
                self._queue.popleft()[0].cancel()
            self._changed.notify_all()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._queue or self._is_closed, IDLE_SECONDS)
            self._idle -= 1
            if not self._queue:
                self._threads -= 1
                return False
            future, call = self._queue.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        return True


class Timers:
    """Calls functions at given times of `time.monotonic`, from one thread. They must not block."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._heap: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._thread: threading.Thread | None = None

    def call_at(self, moment: float, function: Callable[[], None]) -> None:
        with self._changed:
            heapq.heappush(self._heap, (moment, next(self._order), function))
            if not self._thread:
                self._thread = threading.Thread(target=self._keep_time, name="timers", daemon=True)
                self._thread.start()
            if self._heap[0][0] == moment:
                self._changed.notify()

    def _keep_time(self) -> None:
        while True:
            with self._changed:
                while not self._heap or self._heap[0][0] > time.monotonic():
                    self._changed.wait(self._heap[0][0] - time.monotonic() if self._heap else None)
                _, _, function = heapq.heappop(self._heap)
            try:
                function()
            except Exception:
                log.exception("timer_failed")
