"""A controller group is the controllers that run under one lease: the dispatcher's, or one shard's."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Protocol

from nexus.controllers.binding import Binder
from nexus.controllers.clean_up import clean_up
from nexus.controllers.launch import launch
from nexus.controllers.logs import LogCollector
from nexus.controllers.nodes import NodeCacheWriter
from nexus.controllers.probe import Prober
from nexus.controllers.supervise import Supervisor
from nexus.dispatcher.conclude import conclude
from nexus.dispatcher.gates import GateController
from nexus.dispatcher.schedule import Scheduler
from nexus.maintenance.activity import Sampler
from nexus.maintenance.deliveries import Sender
from nexus.maintenance.notifications import Watcher
from nexus.maintenance.retention import Retention
from nexus.maintenance.usage import meter
from nexus.runtime.context import Context, Controller, Pause
from nexus.shards.discovery import ShardSource
from nexus.shards.protocol import GATHER_SECONDS
from nexus.store.queries.fleet import shards as shard_queries
from nexus.store.queries.fleet.leases import SHARD_LEASE_PREFIX, Lease
from nexus.store.transitions.attempts.observe import take_over_launches
from nexus.sync.controller import Sync
from nexus.sync.status import StatusWriter
from nexus.workers.control_loop import ControlLoop
from nexus.workers.threads import ElasticExecutor

CALLS_PER_CONTROLLER = 16

# These block while they wait for news, until their shard is closed.
_WATCHES = (Controller.SUPERVISE, Controller.NODES, Controller.SYNC)
# Late submission wakes these whenever they have work, so they can rest for long.
_WOKEN_FOR_WORK = (Controller.LAUNCH, Controller.CLEAN_UP, Controller.LOGS)
LONG_REST_SECONDS = 60


class Host(Protocol):
    def rest_seconds(self) -> float: ...


class ControllerGroup:
    """A controller never waits for a thread, so a slow or dead shard delays no other."""

    def __init__(self, context: Context, lease: Lease, source: ShardSource | None, host: Host) -> None:
        self.lease = lease
        self.source = source
        context = context.under(lease)
        shard = self.shard = lease.name.removeprefix(SHARD_LEASE_PREFIX) if source else None
        with ExitStack() as resources:
            steps = (
                _shard_steps(context, shard, source, resources)
                if shard and source
                else _dispatcher_steps(context)
            )
            self._resources = resources.pop_all()
        self.loops = {
            controller: ControlLoop(
                f"{controller} ({lease.name})",
                step,
                (lambda: LONG_REST_SECONDS) if controller in _WOKEN_FOR_WORK else host.rest_seconds,
                gap=GATHER_SECONDS if controller in (Controller.CLEAN_UP, Controller.LOGS) else 0,
            )
            for controller, step in steps.items()
        }

    def start(self) -> None:
        for loop in self.loops.values():
            loop.start()

    def stop(self) -> None:
        for loop in self.loops.values():
            loop.stop()

    def close(self, deadline: float) -> None:
        """A step that outlasts the deadline is finished by the next holder, as after a crash."""
        for controller, loop in self.loops.items():
            if controller not in _WATCHES:
                loop.join(deadline)
        # A shard that is stuck in a call may not close, and our caller has all other leases to renew.
        closing = threading.Thread(target=self._resources.close, name=f"close {self.lease.name}", daemon=True)
        closing.start()
        closing.join(max(0, deadline - time.monotonic()))
        for loop in self.loops.values():
            loop.join(deadline)


def _dispatcher_steps(context: Context) -> Mapping[Controller, Callable[[], Pause]]:
    steps: dict[Controller, Callable[[], Pause]] = {
        Controller.SCHEDULE: Scheduler(context).step,
        Controller.CONCLUDE: partial(conclude, context),
        Controller.RETENTION: Retention(context).step,
        Controller.GATES: GateController(context).step,
        Controller.WEBHOOKS: Sender(context).step,
        Controller.NOTIFICATIONS: Watcher(context).step,
        Controller.SAMPLE: Sampler(context).step,
        Controller.METER: partial(meter, context),
    }
    if context.source_cluster:
        steps[Controller.STATUS] = StatusWriter(context, context.source_cluster).step
    return steps


def _shard_steps(
    context: Context, name: str, source: ShardSource, resources: ExitStack
) -> Mapping[Controller, Callable[[], Pause]]:
    shard = source.open(Binder(context, name, source.rebinds))
    resources.callback(shard.close)
    has_node_cache = not shard.terms.is_local
    context.write(
        shard_queries.register,
        shard.terms,
        source.place,
        bool(context.source_cluster and shard.object_cache),
        has_node_cache,
    )
    context.write(take_over_launches, shard.terms.name)
    steps: dict[Controller, Callable[[], Pause]] = {Controller.SUPERVISE: Supervisor(context, shard).step}
    if has_node_cache:
        steps[Controller.NODES] = NodeCacheWriter(context, shard).step
        steps[Controller.PROBE] = Prober(context, shard).step
    if context.source_cluster and shard.object_cache:
        steps[Controller.SYNC] = Sync(context, context.source_cluster, shard).step

    def threads_for(controller: Controller) -> ElasticExecutor:
        calls = ElasticExecutor(f"{controller} {shard.terms.name}", CALLS_PER_CONTROLLER)
        resources.callback(calls.close)
        return calls

    logs = LogCollector(context, shard, threads_for(Controller.LOGS))
    resources.callback(logs.close)
    return steps | {
        Controller.LAUNCH: partial(launch, context, shard, threads_for(Controller.LAUNCH)),
        Controller.CLEAN_UP: partial(clean_up, context, shard, threads_for(Controller.CLEAN_UP), logs),
        Controller.LOGS: logs.step,
    }
