"""The embedded host: inside `nexus serve`, a notification wakes the controller's loop directly."""

from collections.abc import Callable, Collection, Sequence

from nexus.runtime.context import Controller
from nexus.workers.control_loop import REST_SECONDS
from nexus.workers.lease_manager import LeaseManager


class EmbeddedHost:
    def __init__(self, wake_waiters: Callable[[Collection[str]], None]) -> None:
        self.lease_manager: LeaseManager | None = None
        self._wake_waiters = wake_waiters

    def rest_seconds(self) -> float:
        return REST_SECONDS

    def notify(self, controller: Controller, shard: str | None = None) -> None:
        if loop := self.lease_manager and self.lease_manager.loop(controller, shard):
            loop.wake()

    def runs_finished(self, run_ids: Sequence[str]) -> None:
        self._wake_waiters(run_ids)

    def wake(self, ids: Collection[str]) -> None:
        self._wake_waiters(ids)
