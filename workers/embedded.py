"""The embedded host: inside `nexus serve`, a nudge wakes the duty's own thread."""

from collections.abc import Callable, Sequence

from nexus.runtime.context import Duty
from nexus.workers.control_loop import REST_SECONDS
from nexus.workers.lease_manager import Crew


class EmbeddedHost:
    def __init__(self, on_finished: Callable[[Sequence[str]], None]) -> None:
        self.crew: Crew | None = None
        self._on_finished = on_finished

    def rest_seconds(self) -> float:
        return REST_SECONDS

    def summon(self, duty: Duty, shard: str | None) -> bool:
        return False

    def nudge(self, duty: Duty, shard: str | None = None) -> None:
        if routine := self.crew and self.crew.routine(duty, shard):
            routine.wake()

    def runs_finished(self, run_ids: Sequence[str]) -> None:
        self._on_finished(run_ids)
