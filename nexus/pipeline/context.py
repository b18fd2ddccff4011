"""What every stage is given, and how it tells its host that there is more to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import Protocol

from nexus.credentials import Credentials
from nexus.store import runs
from nexus.store.database import Database
from nexus.store.endings import Endings
from nexus.store.objects import ObjectStore
from nexus.templates.configuration import Configuration


class Duty(StrEnum):
    SCHEDULE = "schedule"
    LATE_SUBMISSION = "late-submission"
    LAUNCH = "launch"  # Of one shard.
    CLEAN_UP = "clean-up"  # Of one shard.


class Signals(Protocol):
    """Sent after a commit, from any thread. They only save time: any may be lost or repeated."""

    def nudge(self, duty: Duty, shard: str | None = None) -> None: ...

    def runs_finished(self, run_ids: Sequence[str]) -> None: ...


@dataclass
class Context:
    database: Database
    objects: ObjectStore
    credentials: Credentials
    signals: Signals
    installation: str
    holder: str  # This process's name on leases and claims.
    keep_jobs_seconds: float
    configuration: Callable[[str], Configuration] = field(init=False)

    def __post_init__(self) -> None:
        self.configuration = lru_cache(maxsize=1024)(self._load_configuration)

    def announce(self, endings: Endings) -> None:
        if endings.run_ids:
            self.signals.runs_finished(endings.run_ids)
        for shard in endings.shards_with_jobs_to_stop:
            self.signals.nudge(Duty.CLEAN_UP, shard)

    def _load_configuration(self, configuration_id: str) -> Configuration:
        return Configuration.from_document(self.database.read(runs.configuration_document, configuration_id))
