"""A seeded random walk over the real stages, the real local shard and a real database.

Two workers take turns at the leases. Every database write and every call to the shard is a *point*.
Before or after any point a worker may crash, lose the reply, or stall while the world moves on.
"""

import asyncio
import dataclasses
import io
import os
import random
from contextlib import closing, contextmanager, suppress

import sqlalchemy as sa

from nexus.admission.reasons import reason_for
from nexus.errors import Forbidden, InvalidRequest
from nexus.pipeline.cancel import cancel
from nexus.pipeline.clean_up import clean_up
from nexus.pipeline.conclude import conclude
from nexus.pipeline.context import Periods
from nexus.pipeline.late_submission import take_over
from nexus.pipeline.launch import launch
from nexus.pipeline.membership import LEASE_SECONDS
from nexus.pipeline.reports import receive_result
from nexus.pipeline.schedule import schedule
from nexus.pipeline.supervise import Supervisor
from nexus.runs.records import AttemptId
from nexus.runs.stages import HOLDING_CAPACITY, LIVE, AttemptState, Propagation, Stage
from nexus.shards.protocol import ShardUnavailable
from nexus.store import fleet, history, leases, runs
from tests.support.processes import eventually

SLOTS = 3
PERIODS = Periods(keep_jobs=10, start_grace=120, report_grace=2, retention=1e9)
LEASES = {"dispatcher": (schedule, take_over, conclude), "shard local": (launch, "supervise", clean_up)}
STATES = list(AttemptState)


class Crash(BaseException):
    pass


class InOrder:
    map = staticmethod(map)


class Worker:
    """Stands between the stages and the database and shard, to make each call a point."""

    def __init__(self, machine, name):
        self.machine, self.name, self.leases, self.is_busy = machine, name, {}, False
        self.context = dataclasses.replace(machine.pipeline.context, database=self, holder=name)
        self._real = machine.pipeline.database, machine.pipeline.shard

    def __getattr__(self, name):
        return getattr(next(each for each in self._real if hasattr(each, name)), name)

    def write(self, query, *arguments, **options):
        def checked(tx):
            before = self.machine.rows(tx)
            result = query(tx, *arguments, **options)
            if self.machine.rows(tx) != before:
                is_holder = leases.holders(tx).get(self.acting_for) == self.name
                assert is_holder, "a worker changed state without its lease"
            return result

        def write():
            if self.machine.happens(0.04):  # The commit's reply is lost, and so it is repeated.
                self._real[0].write(checked)
            return self._real[0].write(checked)

        return self._point(write)

    def create(self, job, folder):
        def create():
            uid = self._real[1].create(job, str(self.machine.pipeline.folder))
            self.machine.jobs_made.setdefault(job["metadata"]["name"], set()).add(uid)
            return uid

        return self._call_shard(create)

    def remove(self, name, uid, propagation):
        def remove():
            run = self.machine.pipeline.run(name)
            if run.attempt.job_uid == uid and self._real[1].find(run.attempt.id):
                assert run.stage.is_final, "a Job was deleted before its outcome was stored"
            return self._real[1].remove(name, uid, propagation)

        return self._call_shard(remove)

    def find(self, attempt):
        return self._call_shard(lambda: self._real[1].find(attempt))

    def beat(self):
        database = self._real[0]
        renewed = database.write(leases.renew, list(self.leases.values()), LEASE_SECONDS)
        self.leases = {name: lease for name, lease in self.leases.items() if lease in renewed}
        for name in sorted(LEASES.keys() - self.leases.keys()):
            if lease := database.write(leases.take, name, self.name, LEASE_SECONDS):
                self.leases[name] = lease
                if name == "shard local":
                    self.supervisor = Supervisor(self.context.under(lease), self)
                    take_over(self.machine.pipeline.context.under(lease), "local")

    def perform(self, lease_name, stage):
        context, self.acting_for, self.is_busy = self.context.under(self.leases[lease_name]), lease_name, True
        try:
            if stage == "supervise":
                with closing(self._real[1].watch()) as watch:
                    listing = next(watch)
                ordered = sorted(
                    listing.jobs, key=lambda job: self.machine.accepted.index(job.attempt.run_id)
                )
                self.supervisor.observe(type(listing)(ordered, is_listing=True))
            elif lease_name == "dispatcher":
                stage(context)
            else:
                stage(context, self, InOrder)
        except leases.LeaseLost:
            pass
        finally:
            self.is_busy = False

    def _call_shard(self, call):
        if self.machine.happens(0.04):
            raise ShardUnavailable("the request was lost")
        result = self._point(call)
        if self.machine.happens(0.08):
            raise ShardUnavailable("the reply was lost")
        return result

    def _point(self, call):
        self.machine.interrupt()
        result = call()
        self.machine.check()
        self.machine.interrupt()
        return result


class Machine:
    def __init__(self, pipeline, seed):
        self.pipeline = pipeline
        pipeline.context.periods = PERIODS
        pipeline.database.write(lambda tx: tx.execute(sa.text("DELETE FROM leases")))
        self.random = random.Random(seed)
        self.workers = [Worker(self, "one"), Worker(self, "two")]
        self.has_faults = True
        self.accepted = []
        self.jobs_made = {}  # The UIDs that there have been, by the Job's name.
        self.exit_codes, self.results, self.deleted, self.cancelled = {}, {}, set(), set()
        self.last_seen = {}
        self.broken = None

    def walk(self, steps):
        for _ in range(steps):
            self.step()
        self.settle()

    def happens(self, chance):
        return self.has_faults and self.random.random() < chance

    def interrupt(self):
        if self.happens(0.02):
            raise Crash
        if self.happens(0.08):  # A stall: brief, or past the leases.
            self.pipeline.clock.now += self.random.choice([0, 0, 3, LEASE_SECONDS + 6])
            for _ in range(self.random.randrange(1, 12)):
                self.step()

    def step(self):
        weights = {
            self.work: 20, self.submit: 3, self.cancel: 1, self.report: 1.5, self.exit: 2,
            self.delete_job: 0.3, self.pass_time: 2,
        }  # fmt: skip
        with self._remembering_failure():
            self.random.choices(list(weights), list(weights.values()))[0]()
        self.check()

    def work(self):
        """Nudges may be repeated, so any duty may run at any time, and twice in a row."""
        if idle := [worker for worker in self.workers if not worker.is_busy]:
            worker = self.random.choice(idle)
            if self.random.random() < 0.7:
                worker.beat()
            duties = [(name, stage) for name in sorted(worker.leases) for stage in LEASES[name]]
            try:
                for duty in [self.random.choice(duties)] * self.random.choice([1, 1, 2]) if duties else []:
                    worker.perform(*duty)
            except Crash:
                self.workers[self.workers.index(worker)] = Worker(self, f"{worker.name}'")

    def submit(self):
        parent = self._some_run() if self.random.random() < 0.25 else None
        with suppress(InvalidRequest):
            self.accepted.append(asyncio.run(self.pipeline.submitting("obey", parent_id=parent)))
            os.mkfifo(self.pipeline.folder / self.accepted[-1])

    def cancel(self):
        if run_id := self._some_run():
            self.cancelled.add(run_id)
            cancel(self.pipeline.context, run_id, "test", "", self.random.choice(list(Propagation)))

    def report(self):
        """From a Job that there is or has been: a report may be slow on its way."""
        if run_id := self._some_run(lambda each: each in self.jobs_made):
            before, result = self.pipeline.run(run_id), b"%d" % self.random.randrange(10**9)
            try:
                is_stored = receive_result(
                    self.pipeline.context, AttemptId(run_id, 1), io.BytesIO(result), 9, "a/b"
                )
            except Forbidden:
                is_stored = False
            else:
                is_open = before.attempt.state in LIVE or before.attempt.verdict_due_at
                assert is_open, "an attempt that had ended was heard"
            assert is_stored == (not before.stage.is_final), (
                "a report lost to a verdict, or changed an outcome"
            )
            if is_stored:
                self.results[run_id] = result

    def exit(self):
        if run_id := self._some_run(lambda each: (job := self.pipeline.job(each)) and not job.ended):
            self._end_process(run_id, self.random.choice([0, 3]))

    def delete_job(self):
        if run_id := self._some_run(self.pipeline.job):
            self.deleted.add(run_id)
            eventually(
                lambda: self.pipeline.shard.remove(
                    run_id, self.pipeline.job(run_id).uid, Propagation.BACKGROUND
                )
            )

    def pass_time(self):
        self.pipeline.clock.now += self.random.choice([0.5, 1, 2, 5, 20])

    def settle(self):
        """Once faults stop, every run ends, and nothing is left."""
        self.has_faults = False
        for _ in range(len(self.accepted) + 20):
            self.pipeline.clock.now += 6
            for worker in self.workers:
                worker.beat()
                for name in sorted(worker.leases):
                    for stage in LEASES[name]:
                        worker.perform(name, stage)
            jobs = self.pipeline.shard.inventory()
            for job in jobs:
                if not job.ended:
                    self._end_process(job.name, 0)
            is_open = [run.id for run in self.check() if not run.stage.is_final or _state(run) != "REMOVED"]
            if not jobs and not is_open:
                return
        raise AssertionError(f"runs or Jobs are stuck: {is_open}, {jobs}")

    def rows(self, tx):
        tables = ("runs", "attempts", "history")
        return [sorted(map(repr, tx.execute(sa.text(f"SELECT * FROM {table}")))) for table in tables]

    def check(self):
        assert self.broken is None, self.broken
        with self._remembering_failure():
            return self._check()

    @contextmanager
    def _remembering_failure(self):
        """A stage in which the worker has stalled may swallow it."""
        try:
            yield
        except AssertionError as error:
            self.broken = str(error)
            raise

    def _check(self):
        database = self.pipeline.database
        stored = {run.id: run for run in self.pipeline.all_runs()}
        loads = database.read(fleet.loads)
        assert stored.keys() == set(self.accepted), "an accepted run was lost"
        for run in stored.values():
            if run != (before := self.last_seen.get(run.id, None)):
                self._check_change(before or run, run)
                self.last_seen[run.id] = run
            assert bool(reason_for(run, loads)) != run.stage.is_final, "a waiting run has no reason"
            if run.parent and stored[run.parent.run_id].refuses_children:
                assert run.stage.is_final, "a child escaped the end of its parent"
        holding = [run for run in stored.values() if _state(run) in HOLDING_CAPACITY]
        assert loads[0].held.total() == len(holding), "the slots in use are not the live attempts"
        assert sum(run.depth == 0 for run in holding) <= SLOTS, "there are more attempts than slots"
        return stored.values()

    def _check_change(self, before, run):
        if before.stage.is_final:
            outcomes = [(each.stage, each.finished_at, each.failure_cause) for each in (before, run)]
            assert outcomes[0] == outcomes[1], "a final stage changed"
        assert (before.stage, run.stage) != (Stage.RUNNING, Stage.BUFFERED), "a stage went back"
        assert self.pipeline.database.read(history.of_run, run.id)[-1].stage is run.stage, "the history lags"
        if before.attempt:
            assert before.attempt.id == run.attempt.id, "a run got a second attempt"
            assert STATES.index(before.attempt.state) <= STATES.index(run.attempt.state), (
                "an attempt went back"
            )
            assert before.attempt.job_uid in (None, run.attempt.job_uid), "an attempt got a second Job"
        if run.stage.is_final and not before.stage.is_final:
            self._check_outcome(run)

    def _check_outcome(self, run):
        result = self.pipeline.database.read(runs.result, run.id)
        is_earned = {
            Stage.COMPLETED: self.results.get(run.id) == result.body
            if result
            else self.exit_codes.get(run.id) == 0,
            Stage.FAILED: run.id in self.deleted
            if run.failure_kind == "job-deleted"
            else self.exit_codes.get(run.id),
            Stage.CANCELLED: run.id in self.cancelled or run.parent,
        }
        assert is_earned.get(run.stage), f"nothing that happened to a run explains its end: {run}"

    def _end_process(self, run_id, code):
        self.exit_codes[run_id] = code
        (self.pipeline.folder / run_id).write_text(f"{code}\n")
        self.pipeline.await_job_end(run_id)

    def _some_run(self, is_fit=bool):
        fit = [run_id for run_id in self.accepted[-12:] if is_fit(run_id)]
        return self.random.choice(fit) if fit else None


def _state(run):
    return run.attempt.state if run.attempt else "REMOVED"
