"""A post is the duties that go with one lease: the dispatcher's, or one shard's."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Protocol

from nexus.controllers.binding import Binder
from nexus.controllers.clean_up import clean_up
from nexus.controllers.late_submission import take_over
from nexus.controllers.launch import launch
from nexus.controllers.logs import LogCollector
from nexus.controllers.nodes import Surveyor
from nexus.controllers.probe import Prober
from nexus.controllers.supervise import Supervisor
from nexus.dispatcher.conclude import conclude
from nexus.dispatcher.gates import Releaser
from nexus.dispatcher.schedule import Scheduler
from nexus.maintenance.activity import Sampler
from nexus.maintenance.retention import Retention
from nexus.maintenance.webhooks import Courier
from nexus.runtime.context import Context, Duty, Pause
from nexus.shards.discovery import ShardSource
from nexus.shards.protocol import GATHER_SECONDS
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.fleet.leases import SHARD_LEASE_PREFIX, Lease
from nexus.sync.copier import Sync
from nexus.sync.status import StatusWriter
from nexus.workers.control_loop import Routine

CALLS_PER_DUTY = 16

_WATCHES = (Duty.SUPERVISE, Duty.SURVEY, Duty.SYNC)  # They wait for news, until their shard is closed.


class Host(Protocol):
    def rest_seconds(self) -> float: ...

    def summon(self, duty: Duty, shard: str | None) -> bool:
        """Ask for the duty's next step, without blocking. False leaves it to the duty's own thread."""


class Post:
    """Each duty has threads of its own, so a slow or dead shard delays no other."""

    def __init__(self, context: Context, lease: Lease, source: ShardSource | None, host: Host) -> None:
        self.lease = lease
        self.source = source
        context = context.under(lease)
        shard = lease.name.removeprefix(SHARD_LEASE_PREFIX) if source else None
        with ExitStack() as resources:
            steps = (
                _shard_steps(context, shard, source, resources)
                if shard and source
                else _dispatcher_steps(context)
            )
            self._resources = resources.pop_all()
        self.routines = {
            duty: Routine(
                f"{duty} ({lease.name})",
                step,
                host.rest_seconds,
                partial(host.summon, duty, shard),
                gap=GATHER_SECONDS if duty in (Duty.CLEAN_UP, Duty.RELAY) else 0,
            )
            for duty, step in steps.items()
        }

    def start(self) -> None:
        for routine in self.routines.values():
            routine.start()

    def stop(self) -> None:
        for routine in self.routines.values():
            routine.stop()

    def close(self, deadline: float) -> None:
        """A step that outlasts the deadline is finished by the next holder, as after a crash."""
        for duty, routine in self.routines.items():
            if duty not in _WATCHES:
                routine.join(deadline)
        # A shard that is stuck in a call may not close, and our caller has all other leases to renew.
        closing = threading.Thread(target=self._resources.close, name=f"close {self.lease.name}", daemon=True)
        closing.start()
        closing.join(max(0, deadline - time.monotonic()))
        for routine in self.routines.values():
            routine.join(deadline)


def _dispatcher_steps(context: Context) -> Mapping[Duty, Callable[[], Pause]]:
    steps: dict[Duty, Callable[[], Pause]] = {
        Duty.SCHEDULE: Scheduler(context).step,
        Duty.LATE_SUBMISSION: partial(take_over, context),
        Duty.CONCLUDE: partial(conclude, context),
        Duty.RETENTION: Retention(context).step,
        Duty.RELEASE: Releaser(context).step,
        Duty.WEBHOOKS: Courier(context).step,
        Duty.SAMPLE: Sampler(context).step,
    }
    if context.origin:
        steps[Duty.STATUS] = StatusWriter(context, context.origin).step
    return steps


def _shard_steps(
    context: Context, name: str, source: ShardSource, resources: ExitStack
) -> Mapping[Duty, Callable[[], Pause]]:
    shard = source.open(Binder(context, name, source.rebinds))
    resources.callback(shard.close)
    is_surveyed = not shard.terms.is_local
    context.write(
        shard_queries.register, shard.terms, source.place, bool(context.origin and shard.shelf), is_surveyed
    )
    take_over(context, shard.terms.name)
    steps: dict[Duty, Callable[[], Pause]] = {Duty.SUPERVISE: Supervisor(context, shard).step}
    if is_surveyed:
        steps[Duty.SURVEY] = Surveyor(context, shard).step
        steps[Duty.PROBE] = Prober(context, shard).step
    if context.origin and shard.shelf:
        steps[Duty.SYNC] = Sync(context, context.origin, shard.terms.name, shard.shelf).step

    def threads_for(duty: Duty) -> ThreadPoolExecutor:
        calls = ThreadPoolExecutor(CALLS_PER_DUTY, f"{duty} {shard.terms.name}")
        resources.callback(calls.shutdown, wait=False, cancel_futures=True)
        return calls

    logs = LogCollector(context, shard, threads_for(Duty.RELAY))
    resources.callback(logs.close)
    return steps | {
        Duty.LAUNCH: partial(launch, context, shard, threads_for(Duty.LAUNCH)),
        Duty.CLEAN_UP: partial(clean_up, context, shard, threads_for(Duty.CLEAN_UP), logs),
        Duty.RELAY: logs.step,
    }
