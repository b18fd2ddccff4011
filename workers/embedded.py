"""The embedded host: a thread for each duty, inside `nexus serve`.

Every shard has threads of its own, so a slow or dead one delays no other.
"""

import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import structlog

from nexus.catalog.cache import Catalog
from nexus.errors import Unavailable
from nexus.pipeline.clean_up import clean_up
from nexus.pipeline.context import Context, Duty
from nexus.pipeline.late_submission import take_over
from nexus.pipeline.launch import launch
from nexus.pipeline.schedule import Dispatcher
from nexus.pipeline.supervise import Supervisor
from nexus.pipeline.tenancy import RENEW_SECONDS, Tenancy
from nexus.shards.protocol import Shard
from nexus.store import fleet

log = structlog.get_logger()

# How long a duty rests when nobody nudges it. This is what serves timers, and what mends a lost nudge.
REST_SECONDS = 2
CALLS_PER_SHARD = 16
STOP_SECONDS = 3
FEED_STOP_SECONDS = 0.5  # Enough for a folder. A cluster's watch is blocked in a read, and holds nothing.


class ThreadSignals:
    def __init__(self, on_finished: Callable[[Sequence[str]], None]) -> None:
        self._on_finished = on_finished
        self.events: dict[tuple[Duty, str | None], threading.Event] = defaultdict(threading.Event)

    def nudge(self, duty: Duty, shard: str | None = None) -> None:
        if event := self.events.get((duty, shard)):
            event.set()

    def runs_finished(self, run_ids: Sequence[str]) -> None:
        self._on_finished(run_ids)


class EmbeddedHost:
    def __init__(
        self, context: Context, signals: ThreadSignals, catalog: Catalog, shards: Sequence[Shard]
    ) -> None:
        self._context = context
        self._signals = signals
        self._catalog = catalog
        self._shards = shards
        self._tenancy = Tenancy(context.database, context.holder)
        self._stopping = threading.Event()
        self._threads: dict[threading.Thread, float] = {}  # With how long a stop waits for each.
        self._pools: list[ThreadPoolExecutor] = []

    def start(self) -> None:
        """The caller has made sure that no other process goes by this one's holder name."""
        context = self._context
        self._tenancy.begin()
        self._repeat("tenancy", self._keep_tenancy, self._stopping)
        context.database.write(fleet.replace, [shard.terms for shard in self._shards])
        take_over(context, dead_holder=context.holder)
        for feed in self._catalog.feeds:
            follow = partial(self._catalog.follow, feed, self._stopping)
            self._repeat("catalog", follow, self._stopping, FEED_STOP_SECONDS)
        self._start_duty(Duty.SCHEDULE, None, Dispatcher(context).run_round)
        self._start_duty(Duty.LATE_SUBMISSION, None, partial(take_over, context))
        for shard in self._shards:
            name = shard.terms.name
            self._repeat(f"supervise {name}", Supervisor(context, shard).run, self._stopping)
            for duty, stage in ((Duty.LAUNCH, launch), (Duty.CLEAN_UP, clean_up)):
                self._pools.append(ThreadPoolExecutor(CALLS_PER_SHARD, f"{duty} {name}"))
                self._start_duty(duty, name, partial(stage, context, shard, self._pools[-1]))

    def stop(self) -> None:
        """A stage that is cut short here is finished after the next start, as after a crash."""
        self._stopping.set()
        for event in self._signals.events.values():
            event.set()
        for shard in self._shards:
            shard.close()
        began = time.monotonic()
        for thread, seconds in self._threads.items():
            thread.join(max(0, began + seconds - time.monotonic()))
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        with suppress(Unavailable):
            self._tenancy.end()

    def _keep_tenancy(self) -> bool:
        if not self._stopping.wait(RENEW_SECONDS) and not self._tenancy.renew():
            log.error("stopping", reason="another server took the database over while this one stalled")
            os.kill(os.getpid(), signal.SIGTERM)
        return True

    def _start_duty(self, duty: Duty, shard: str | None, step: Callable[[], bool | None]) -> None:
        self._repeat(f"{duty} {shard or ''}".strip(), step, self._signals.events[duty, shard])

    def _repeat(
        self,
        name: str,
        step: Callable[[], bool | None],
        wake: threading.Event,
        stop_seconds: float = STOP_SECONDS,
    ) -> None:
        """Call `step` until the host stops: again at once if it returns True, otherwise after a rest."""

        def loop() -> None:
            while not self._stopping.is_set():
                try:
                    if not step():
                        wake.wait(REST_SECONDS)
                except Exception as error:
                    if not isinstance(error, Unavailable) and not self._stopping.is_set():
                        log.exception("duty_failed", duty=name)
                    self._stopping.wait(REST_SECONDS)
                if wake is not self._stopping:
                    wake.clear()  # Before the next step, which sees all that the nudges so far were about.

        thread = threading.Thread(target=loop, name=name, daemon=True)
        thread.start()
        self._threads[thread] = stop_seconds
