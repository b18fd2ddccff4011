"""The Celery host: inside `nexus worker`, a nudge arrives as a task, which takes the duty's next step."""

import threading
import time
from collections.abc import Sequence

import structlog
from celery.worker import state

from nexus.runtime.context import Duty
from nexus.workers.celery.app import TASKS, queue_of, register_tasks
from nexus.workers.celery.notifier import RedisSignals
from nexus.workers.control_loop import REST_SECONDS, Routine
from nexus.workers.lease_manager import Crew
from nexus.workers.membership import BEAT_SECONDS

log = structlog.get_logger()

# Threads are made as they are needed, and a duty uses one at most.
MAX_TASKS = 512
DEAF_SECONDS = 3 * BEAT_SECONDS
DEAF_REST_SECONDS = 0.25
STOP_SECONDS = 2


class CeleryHost:
    """It pings itself through Redis. While no ping arrives, its duties poll the database instead."""

    def __init__(self, signals: RedisSignals, installation: str, name: str) -> None:
        self.crew: Crew | None = None
        self._signals = signals
        self._name = name
        self._queue = queue_of(installation, name)
        self._pinged_at = -float(DEAF_SECONDS)
        self._stopping = threading.Event()
        self._pinger = Routine("ping", lambda: signals.ping(name), lambda: BEAT_SECONDS)
        self._consumer = threading.Thread(target=self._consume, name="celery", daemon=True)

    @property
    def hears_nudges(self) -> bool:
        return time.monotonic() < self._pinged_at + DEAF_SECONDS

    def rest_seconds(self) -> float:
        return REST_SECONDS if self.hears_nudges else DEAF_REST_SECONDS

    def summon(self, duty: Duty, shard: str | None) -> bool:
        if is_sent := duty in TASKS and self.hears_nudges:
            self._signals.nudge(duty, shard)
        return is_sent

    def nudge(self, duty: Duty, shard: str | None = None) -> None:
        if not self.hears_nudges and (routine := self._routine(duty, shard)):
            routine.wake()
        else:
            self._signals.nudge(duty, shard)

    def runs_finished(self, run_ids: Sequence[str]) -> None:
        self._signals.runs_finished(run_ids)

    def start(self) -> None:
        app = self._signals.app
        app.set_default()  # Where the pool's threads look tasks up.
        app.conf.update(task_queues=[self._queue], task_default_queue=self._queue.name)
        register_tasks(app, self._perform, self._note_ping)
        self._consumer.start()
        self._pinger.start()

    def stop(self) -> None:
        self._pinger.stop()
        self._stopping.set()
        # What Celery's own signal handler sets: the exit code of a warm shutdown.
        state.should_stop = 0  # type: ignore[assignment]
        self._consumer.join(STOP_SECONDS)

    def _consume(self) -> None:
        while not self._stopping.is_set():  # Celery reconnects by itself, and returns on any other error.
            try:
                self._signals.app.WorkController(
                    hostname=f"nexus@{self._name}",
                    pool_cls="threads",
                    concurrency=MAX_TASKS,
                    without_gossip=True,
                    without_mingle=True,
                    without_heartbeat=True,
                ).start()
            except Exception:
                log.exception("celery_failed")
            self._stopping.wait(REST_SECONDS)

    def _perform(self, duty: Duty, shard: str | None) -> None:
        self._signals.note_receipt(duty, shard)
        # Without one the lease has moved on, and its new holder has begun.
        if routine := self._routine(duty, shard):
            routine.perform()

    def _routine(self, duty: Duty, shard: str | None) -> Routine | None:
        return self.crew.routine(duty, shard) if self.crew else None

    def _note_ping(self) -> None:
        self._pinged_at = time.monotonic()
