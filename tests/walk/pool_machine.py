"""The random walk with pools beside the Jobs.

A runner's Job is a real process, which is ended, evicted and lost as any other. The walk makes its
exchanges: it takes, reports, fails and gives back runs, loses replies, and delivers old requests late.
"""

import asyncio
from collections import Counter
from contextlib import suppress

import sqlalchemy as sa
from msgspec import structs

from nexus.errors import Conflict, Forbidden
from nexus.runs.exchange import Error, ExchangeRequest, RunReport
from nexus.runs.pooled_outcomes import MAX_RUNNER_DEATHS
from nexus.runs.records import AttemptId
from nexus.runs.stages import Stage
from nexus.store.queries import history, runs
from nexus.store.queries.fleet.leases import DISPATCHER
from tests.support.runners import pooled, runners_of
from tests.walk.machine import MANIFESTS, OBEY, Machine

MAX_RUNNERS, RETRIES = 2, 1
LIMITS = {"max": MAX_RUNNERS, "idleSeconds": 8}
RELAUNCH = {"onLostShard": "relaunch", "lostShardGraceSeconds": 2}
LEASES = sa.text("""
    SELECT runner_id, number = attempt AND lane IS NULL FROM attempts JOIN runs ON seq = run_seq
    WHERE state = 'LEASED'
""")


class Process:
    def __init__(self):
        self.sequence, self.held, self.reports, self.undelivered = 0, {}, [], []


class PoolMachine(Machine):
    manifests = (
        *MANIFESTS,
        pooled("pooled", OBEY, runners=LIMITS, retries=RETRIES),
        pooled("pooled-relaunches", OBEY, runners=LIMITS, dispatch=RELAUNCH),
    )
    algorithms = ("pooled",) * 12 + ("pooled-relaunches",) * 2 + ("stays",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.processes = {}  # By the runner's attempt.
        self.errors = Counter()  # By run.

    def weights(self):
        """Runners must live long enough to take runs, so what ends a Job is rarer than in the plain walk."""
        rarer = {step: weight / 3 for step, weight in super().weights().items()}
        return rarer | {self.work: 10, self.submit: 3, self.exchange: 6, self.deliver_late: 1}

    def walk(self, steps):
        """The faults begin once a runner is up, since most of a short walk would pass in getting one."""
        self.has_faults = False
        for _ in range(50):
            if self._live_runners():
                break
            self.submit() if len(self.accepted) < 6 else self.work()
        self.has_faults = True
        super().walk(steps)

    def _some(self, candidates, is_fit=bool):
        return super()._some([each for each in candidates if is_fit(each)])

    def exchange(self):
        for attempt in [each for each in self._live_runners() if self.random.random() < 0.7]:
            process = self.processes.setdefault(attempt, Process())
            for run_id in list(process.held)[: self.random.randrange(3)]:
                self._execute(process, run_id, fails=self.happens(0.25))
            while len(process.held) > 1 and self.happens(0.2):
                process.held.popitem()
                self.seen["runs given back"] += 1
            self._call(attempt, process, self.random.choice([0, 1, 3, 3]))

    def deliver_late(self):
        if attempt := self._some(self.processes, lambda each: self.processes[each].undelivered):
            self._deliver(attempt)

    def _deliver(self, attempt):
        with suppress(Conflict, Forbidden):
            self.pipeline.exchanges.exchange(attempt, self.processes[attempt].undelivered.pop())
        self.seen["late requests"] += 1

    def _end_process(self, attempt, code):
        self.seen["runners that died with runs"] += bool(
            attempt in self.processes and self.processes[attempt].held
        )
        super()._end_process(attempt, code)

    def _execute(self, process, run_id, *, fails):
        attempt = AttemptId(run_id, process.held.pop(run_id))
        if fails:
            self.errors[run_id] += 1
            process.reports.append(RunReport(run_id, attempt.number, error=Error("it broke")))
        else:
            self.results[attempt] = b"%d" % self.random.randrange(10**9)
            process.reports.append(RunReport(run_id, attempt.number, self.results[attempt].decode()))

    def _call(self, attempt, process, take):
        process.sequence += 1
        request = ExchangeRequest(process.sequence, list(process.reports), [], list(process.held), take)
        if self.happens(0.2):
            return process.undelivered.append(request)
        try:
            reply = self.pipeline.exchanges.exchange(attempt, request).reply
        except Forbidden:
            process.held.clear()
            return self._end_process(attempt, 1)
        if self.happens(0.1):
            self.seen["lost replies"] += 1
            return None
        for run_id in reply.stop:
            assert self.pipeline.run(run_id).stage.is_final, "a runner lost a run that it was executing"
            del process.held[run_id]
        for run in reply.runs:
            self._check_lease(run.id)
        process.held |= {run.id: run.attempt for run in reply.runs}
        process.reports.clear()
        if reply.runs and process.undelivered and self.happens(0.7):
            self._deliver(attempt)
        return self._end_process(attempt, 0) if reply.exit and not process.held else None

    def _check_lease(self, run_id):
        run = self.pipeline.run(run_id)
        assert not run.stage.is_final, "a run that had finished was leased"
        holders = [
            each for each in self._live_runners() if run_id in self.processes.get(each, Process()).held
        ]
        assert not holders or run.algorithm == "pooled-relaunches", "two runners execute one run"
        self.seen["leases"] += self.has_faults

    def _let_finish(self, attempt):
        if not self.pipeline.run(attempt.run_id).runner_of:
            return super()._let_finish(attempt)
        process = self.processes.setdefault(attempt, Process())
        while self._is_running(attempt):
            for run_id in list(process.held):
                self._execute(process, run_id, fails=False)
            self._call(attempt, process, 3)
            if not process.held:
                break
        return None

    def _live_runners(self):
        return [
            each
            for each in self.jobs_made
            if self.pipeline.run(each.run_id).runner_of and self._is_running(each)
        ]

    def _check_limits(self):
        super()._check_limits()
        runners = runners_of(self.pipeline)
        for runner_id, is_current in self.pipeline.database.read(lambda tx: tx.execute(LEASES).all()):
            assert runner_id in [each.id for each in runners], "a run is leased to a runner that is forgotten"
            assert is_current, "a run has two live attempts"
        at_work = Counter(each.pool_id for each in runners if each.shard and each.state != "exiting")
        assert max(at_work.values(), default=0) <= MAX_RUNNERS, "a pool is over its max"

    def _check_change(self, before, run):
        if not run.algorithm.startswith("pooled"):
            return super()._check_change(before, run)
        # Attempts come and go freely on runners, so only the rules for the run itself apply.
        has_begun = run.attempt and not before.attempt
        return super()._check_change(
            structs.replace(before, attempt=None),
            structs.replace(run, attempt=run.attempt if has_begun else None),
        )

    def _check_outcome(self, run):
        if (
            not run.algorithm.startswith("pooled")
            or run.stage is Stage.CANCELLED
            or run.failure_kind == "dependency"
        ):
            return super()._check_outcome(run)
        run, read = self.pipeline.run(run.id), self.pipeline.database.read
        lines = [event.message for event in read(history.of_run, run.id)]
        is_earned = {
            Stage.COMPLETED: lambda: self.results.get(run.attempt.id) == read(runs.result, run.id).body,
            Stage.FAILED: lambda: (
                sum(line.endswith("It is tried again.") for line in lines) == MAX_RUNNER_DEATHS - 1
                if run.failure_kind == "runner-lost"
                else self.errors[run.id] > RETRIES * (run.algorithm == "pooled")
            ),
            Stage.SCHEDULING_FAILED: lambda: self.blocked or self.exit_codes,
        }
        assert is_earned.get(run.stage, bool)(), f"nothing that a runner did explains a run's end: {run}"
        self.seen[f"pooled runs {run.stage}"] += 1
        return None


class TwoRunners(PoolMachine):
    """A fixed walk that random ones seldom take: two runners ask for runs, with only a round in between."""

    def walk(self, steps):
        self.has_faults = False
        self.accepted = [asyncio.run(self.pipeline.submitting("pooled")) for _ in range(6)]
        self.after = dict.fromkeys(self.accepted, ())
        for _ in range(steps):
            if len(self._live_runners()) < MAX_RUNNERS:
                self.work()
        first, second = self._live_runners()
        for attempt in (first, second):
            self._call(attempt, self.processes.setdefault(attempt, Process()), 3)
            for worker in self.workers:
                worker.beat()
                for lease, controller in worker.all_controllers():
                    if lease == DISPATCHER:
                        worker.perform(lease, controller)
        self.settle()
