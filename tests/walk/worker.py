"""A worker of the state machine. Every database write and every call to a shard is a *point*.

Before or after any point a worker may crash, lose the reply, or stall while the world moves on.
"""

import dataclasses
import os
import threading
from contextlib import closing, suppress
from functools import partial

from nexus.controllers.clean_up import clean_up
from nexus.controllers.launch import launch
from nexus.controllers.logs import LogCollector
from nexus.controllers.supervise import Supervisor
from nexus.dispatcher.conclude import conclude
from nexus.dispatcher.gates import GateController
from nexus.dispatcher.schedule import Scheduler
from nexus.maintenance.deliveries import Sender
from nexus.runs.stages import AttemptState
from nexus.shards.protocol import ShardUnavailable, WatchUpdate
from nexus.store.queries.fleet import leases
from nexus.store.transitions.attempts.observe import take_over_launches
from nexus.templates.jobs.labels import attempt_of
from nexus.workers.membership import LEASE_SECONDS
from tests.support.processes import eventually


class Crash(BaseException):
    pass


class InOrder:
    map = staticmethod(map)


class Worker:
    """Stands between the stages and the database."""

    def __init__(self, machine, name):
        self.machine, self.name, self.is_busy = machine, name, False
        self.leases, self.controllers = {}, {}
        self._database = machine.pipeline.database
        self.context = dataclasses.replace(machine.pipeline.context, database=self, holder=name)

    def __getattr__(self, name):
        return getattr(self._database, name)

    def write(self, query, *arguments, **options):
        def checked(tx):
            before = self.machine.rows(tx)
            result = query(tx, *arguments, **options)
            if self.machine.rows(tx) != before:
                is_holder = leases.holders(tx).get(self._acting_for) == self.name
                with self.machine.remembering_failure():
                    assert is_holder, "a worker changed state without its lease"
            return result

        def write():
            if self.machine.happens(0.04):  # The commit's reply is lost, and so it is repeated.
                self._database.write(checked)
            return self._database.write(checked)

        return self.machine.point(write)

    def beat(self):
        renewed = self._database.write(leases.renew, list(self.leases.values()), LEASE_SECONDS)
        self.leases = {name: lease for name, lease in self.leases.items() if lease in renewed}
        for shard in (None, *self.machine.pipeline.shards):
            name = leases.lease_name(shard)
            if name not in self.leases and (
                lease := self._database.write(leases.take, name, self.name, LEASE_SECONDS)
            ):
                self.leases[name] = lease
                self.controllers[name] = self._take_up(lease, shard)

    def all_controllers(self):
        return [(name, controller) for name in sorted(self.leases) for controller in self.controllers[name]]

    def perform(self, lease_name, controller):
        self._acting_for, self.is_busy = lease_name, True
        try:
            with suppress(leases.LeaseLost):
                controller()
        finally:
            self.is_busy = False

    def _take_up(self, lease, name):
        context = self.context.under(lease)
        if name is None:
            return [
                GateController(context).step,
                Scheduler(context).step,
                partial(conclude, context),
                partial(_send_webhooks, Sender(context)),
            ]
        shard = FaultyShard(self.machine, name)
        self.machine.pipeline.context.under(lease).write(take_over_launches, name)
        supervisor = Supervisor(context, shard)
        return [
            partial(launch, context, shard, InOrder),
            lambda: supervisor.observe(shard.listing()),
            partial(clean_up, context, shard, InOrder, LogCollector(context, shard, InOrder)),
        ]


def _send_webhooks(sender):
    """It waits for the answers, so that the seed alone decides in which step they are stored."""
    sender.step()
    for thread in threading.enumerate():
        if thread.name == "webhook":
            thread.join()


class FaultyShard:
    def __init__(self, machine, name):
        self._machine, self._name, self._real = machine, name, machine.pipeline.shards[name]

    def __getattr__(self, name):
        return getattr(self._real, name)

    def listing(self):
        if self._name in self._machine.lost:
            return WatchUpdate(problem="no answer")
        with closing(self._real.watch()) as watch:
            jobs = map(self._machine.as_reported, next(watch).jobs)
        run = self._machine.pipeline.run
        return WatchUpdate(
            sorted(jobs, key=lambda job: (run(job.attempt.run_id).seq, job.attempt.number)), is_listing=True
        )

    def create(self, job, folder):
        pipeline = self._machine.pipeline
        attempt = attempt_of(job["metadata"]["labels"], pipeline.context.installation)

        def create():
            with suppress(FileExistsError):
                os.mkfifo(self._machine.pipe_of(attempt))
            uid = self._real.create(job, str(pipeline.folder))
            self._machine.note_job(attempt, self._real)
            return uid

        return self._call(create)

    def remove(self, name, uid, propagation):
        def remove():
            run = self._machine.pipeline.run(name[:36])
            is_needed = run.attempt.job_uid == uid and run.attempt.state is not AttemptState.WITHDRAWN
            if is_needed and self._real.find(run.attempt.id):
                with self._machine.remembering_failure():
                    assert run.stage.is_final or run.lane, "a Job was deleted before its outcome was stored"
            return self._real.remove(name, uid, propagation)

        return self._call(remove)

    def find(self, attempt):
        return self._call(lambda: self._machine.as_reported(self._real.find(attempt)))

    def within(self, namespace):
        return self

    def mark_finished(self, attempt, uid):
        return self._call(lambda: self._real.mark_finished(attempt, uid))

    def interrupt(self, attempt, uid):
        def interrupt():
            self._real.interrupt(attempt, uid)
            eventually(
                lambda: not (job := self._real.find(attempt)) or job.ended
            )  # So that a seed decides all.

        return self._call(interrupt)

    def _call(self, call):
        if self._name in self._machine.lost or self._machine.happens(0.04):
            raise ShardUnavailable("the request was lost")
        result = self._machine.point(call)
        if self._machine.happens(0.08):
            raise ShardUnavailable("the reply was lost")
        return result
