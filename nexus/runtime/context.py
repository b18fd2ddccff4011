"""What every stage is given, and how it tells its host that there is more to do."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import Concatenate, ParamSpec, Protocol, Self, TypeVar

from nexus.credentials import Credentials
from nexus.kube.object_cache import ObjectCache
from nexus.placement import Demand
from nexus.plugins.policy_file import PolicyFile
from nexus.runs.logs import LogLimit
from nexus.runtime.budget import MemoryBudget
from nexus.runtime.quarantine import Quarantine
from nexus.store.database import Database, Transaction
from nexus.store.objects import ObjectStore
from nexus.store.queries import runs
from nexus.store.queries.fleet import leases
from nexus.store.transitions.endings import Endings
from nexus.store.transitions.submissions import NewRun
from nexus.templates.configuration import Configuration
from nexus.templates.needs import Needs

P = ParamSpec("P")
T = TypeVar("T")

# What a stage returns: the seconds until it has more to do, or None if it knows of nothing.
Pause = float | None
AT_ONCE = 0.0


class Controller(StrEnum):
    # Under the dispatcher's lease.
    SCHEDULE = "schedule"
    LATE_SUBMISSION = "late-submission"
    CONCLUDE = "conclude"
    RETENTION = "retention"
    STATUS = "status"
    GATES = "release"
    WEBHOOKS = "webhooks"
    SAMPLE = "sample"
    # Under a shard's.
    LAUNCH = "launch"
    SUPERVISE = "supervise"
    NODES = "survey"
    PROBE = "probe"
    CLEAN_UP = "clean-up"
    SYNC = "sync"
    LOGS = "relay"  # Collects logs.


class Notifier(Protocol):
    """Sent after a commit, from any thread. They only save time: any may be lost or repeated."""

    def notify(self, controller: Controller, shard: str | None = None) -> None: ...

    def runs_finished(self, run_ids: Sequence[str]) -> None: ...


@dataclass(frozen=True)
class Periods:
    """In seconds. The settings say what each is for."""

    keep_jobs: float
    start_grace: float
    report_grace: float
    retention: float
    reserve_after: float = 300
    move_after: float = 60


@dataclass(frozen=True)
class SyncSource:
    """Where the objects are that shards get copies of."""

    object_cache: ObjectCache
    alias: str  # Marks a copy as ours.


@dataclass
class Context:
    database: Database
    objects: ObjectStore
    credentials: Credentials
    notifier: Notifier
    installation: str
    holder: str  # This process's name on leases and claims.
    periods: Periods
    source_cluster: SyncSource | None = None  # None if this process copies nothing.
    lease: leases.Lease | None = None
    webhook_prefixes: tuple[str, ...] = ()
    log_limit: LogLimit = field(default_factory=LogLimit)
    memory: MemoryBudget = field(default_factory=MemoryBudget)
    placement: PolicyFile = field(default_factory=PolicyFile)
    known_needs: dict[str, Needs] = field(
        default_factory=dict
    )  # By id: one for each edit of a template, at most.
    quarantine: Quarantine = field(init=False)
    configuration: Callable[[str], Configuration] = field(init=False)
    # Given a configuration's id, a queue and the parent's shard.
    demand: Callable[[str, str, str | None], Demand] = field(init=False)

    def __post_init__(self) -> None:
        self.quarantine = Quarantine(self.database.clock)
        self.configuration = lru_cache(maxsize=1024)(self._load_configuration)
        self.demand = lru_cache(maxsize=4096)(self._work_out_demand)

    def under(self, lease: leases.Lease) -> Self:
        fenced = copy.copy(self)
        fenced.lease = lease
        return fenced

    def write(self, query: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Raises `LeaseLost`, having changed nothing, once the lease has lapsed or passed on."""

        def fenced(tx: Transaction) -> T:
            if self.lease:
                leases.require(tx, self.lease)
            return query(tx, *args, **kwargs)

        return self.database.write(fenced)

    def is_readable(self, configuration_id: str, queue: str) -> bool:
        """False if that stored configuration cannot be used. Its runs are then passed over, and say so."""
        if not self.quarantine.holds("configuration", configuration_id):
            with self.quarantine.guard("configuration", configuration_id):
                self.demand(configuration_id, queue, None)
                return True
        return False

    def announce(self, endings: Endings) -> None:
        if endings.run_ids:
            self.notifier.runs_finished(endings.run_ids)
        for shard in endings.shards_to_clean_up:
            self.notifier.notify(Controller.CLEAN_UP, shard)
        if endings.concerns_waiting_runs:
            self.notifier.notify(Controller.GATES)
        if endings.owes_webhooks:
            self.notifier.notify(Controller.WEBHOOKS)

    def announce_arrival(self, new_runs: Sequence[NewRun]) -> None:
        """Of what the scheduler's own nudge does not cover."""
        if any(run.after or run.not_before or run.sweep_id for run in new_runs):
            self.notifier.notify(Controller.GATES)
        if any(run.webhook and (run.memo or run.dry_run) for run in new_runs):
            self.notifier.notify(Controller.WEBHOOKS)

    def _load_configuration(self, configuration_id: str) -> Configuration:
        return Configuration.from_document(self.database.read(runs.configuration_document, configuration_id))

    def _work_out_demand(self, configuration_id: str, queue: str, parent_shard: str | None) -> Demand:
        return Demand.of_run(self.configuration(configuration_id), queue, parent_shard)
