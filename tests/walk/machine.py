"""A seeded random walk over the real stages, two real local shards and a real database.

Two workers take turns at the leases. Meanwhile runs are submitted, held, ended, evicted, killed for memory,
cancelled and retried, a receiver of webhooks fails, and shards are lost, drained and unfit for some runs.
"""

import asyncio
import io
import itertools
import random
from collections import Counter
from contextlib import suppress

import sqlalchemy as sa
from msgspec import structs

from nexus.access.rights import ANYONE
from nexus.admission.capacity import Cordon
from nexus.errors import Forbidden, InvalidRequest
from nexus.maintenance.usage import meter
from nexus.runs.accounting.usage import Span
from nexus.runs.jobs import CONTAINER_ENDS, KILLED, Condition, Reason
from nexus.runs.stages import LIVE, AttemptState, Propagation
from nexus.runtime.context import Periods
from nexus.service.attempts.reports import receive_result, serve_payload
from nexus.service.cancel import cancel
from nexus.service.retry import retry
from nexus.store.queries import deliveries
from nexus.store.queries.fleet import shards as shard_queries
from nexus.workers.membership import LEASE_SECONDS
from tests.support.manifests import queue, template
from tests.support.processes import eventually
from tests.support.usage import miscounted_usage
from tests.walk.invariants import EVICTED, MAX_RUNNING, OUT_OF_MEMORY, SLOTS, Invariants
from tests.walk.worker import Crash, Worker

PERIODS = Periods(keep_jobs=10, start_grace=15, report_grace=2, retention=1e9, move_after=10)
OBEY = 'read code < "$NEXUS_RUN_ID-$NEXUS_ATTEMPT"; exit $code'
MANIFESTS = [
    queue("tight", maxRunning=MAX_RUNNING),
    template("stays", OBEY, fatal=[3], retries=1),
    template(
        "grows",
        OBEY,
        fatal=[3],
        computeResources={"limits": {"memory": "100Mi"}},
        dispatch={"memoryGrowth": {"max": "400Mi"}},
    ),
    template("relaunches", OBEY, fatal=[3], dispatch={"onLostShard": "relaunch", "lostShardGraceSeconds": 2}),
]
NO_CLAIM = Condition(Reason.MISSING_CLAIM, "no such claim")


class Machine(Invariants):
    manifests = MANIFESTS
    algorithms = ("stays", "stays", "relaunches", "relaunches", "grows")

    def __init__(self, pipeline, receiver, seed):
        self.pipeline, self.receiver = pipeline, receiver
        pipeline.context.webhook_prefixes = (receiver.prefix,)
        pipeline.context.periods = PERIODS
        pipeline.define(*self.manifests)
        pipeline.add_shard(
            "spare", SLOTS
        ).starts_at_once = False  # As on a cluster, where a pod may not start.
        pipeline.database.write(lambda tx: tx.execute(sa.text("DELETE FROM leases")))
        self.random = random.Random(seed)
        self.workers = [Worker(self, "one"), Worker(self, "two")]
        self.has_faults = True
        self.accepted = []
        self.jobs_made = {}  # The shard, by attempt.
        self.lost = set()
        self.served = {}  # The last attempt that got the payload, by run.
        self.exit_codes, self.results, self.deleted, self.cancelled = {}, {}, set(), set()
        self.disguises = {}  # By attempt: how a cluster would describe its end, which no local shard does.
        self.blocked = set()  # Attempts whose pods a cluster would not start.
        self.after = {}  # The runs that each run is to start after.
        self.last_seen, self.spans = {}, {}
        self.seen = Counter()  # What the walk has brought about.
        self.broken = None
        self._steps = itertools.count()

    def walk(self, steps):
        for _ in range(steps):
            self.step()
        self.settle()

    def happens(self, chance):
        return self.has_faults and self.random.random() < chance

    def point(self, call):
        self._interrupt()
        result = call()
        self.check()
        self._interrupt()
        return result

    def weights(self):
        return {
            self.work: 10, self.submit: 3.5, self.cancel: 0.7, self.fetch: 1, self.report: 2, self.exit: 2,
            self.delete_job: 0.3, self.pass_time: 2, self.lose_or_regain: 2, self.drain_or_uncordon: 1,
            self.evict: 0.6, self.run_out_of_memory: 1, self.retry: 0.6, self.break_or_mend_receiver: 0.5,
        }  # fmt: skip

    def step(self):
        weights = self.weights()
        with self.remembering_failure():
            self.random.choices(list(weights), list(weights.values()))[0]()
        if next(self._steps) % 5 == 0:
            meter(self.pipeline.context)
        self.check()

    def work(self):
        """Notifications may be lost or repeated, so any controller may run at any time."""
        if idle := [worker for worker in self.workers if not worker.is_busy]:
            self.pipeline.clock.now += 0.5
            worker = self.random.choice(idle)
            worker = worker if worker.leases or self.random.random() < 0.3 else idle[idle.index(worker) - 1]
            if self.random.random() < 0.8:
                worker.beat()
            controllers = worker.all_controllers()
            try:
                for controller in [each for each in controllers if self.random.random() < 0.6]:
                    worker.perform(*controller)
            except Crash:
                self.workers[self.workers.index(worker)] = Worker(self, f"{worker.name}'")

    def submit(self):
        chance, now = self.random.random, self.pipeline.clock.now
        request = {
            "parent_id": self._some(self.accepted) if chance() < 0.25 else None,
            "queue": self.random.choice(["default", "tight"]),
            "after": (self._some(self.accepted),) if self.accepted and chance() < 0.2 else None,
            "not_before": now + self.random.choice([2, 30]) if chance() < 0.15 else None,
            "webhook": f"{self.receiver.prefix}/a" if chance() < 0.3 else None,
        }
        algorithm = self.random.choice(self.algorithms)
        with suppress(InvalidRequest):
            self.accepted.append(asyncio.run(self.pipeline.submitting(algorithm, **request)))
            self.after[self.accepted[-1]] = request["after"] or ()

    def retry(self):
        if run_id := self._some(self.accepted, lambda each: self.pipeline.run(each).stage.is_final):
            before = self.pipeline.run(run_id)
            new = retry(self.pipeline.context, self.pipeline.intake, ANYONE, [before])[run_id]
            assert before.retried_by in (None, new), "a run was retried twice"
            if isinstance(new, str) and not before.retried_by:
                self.after[new] = tuple(map(self._latest_retry, self.after[run_id]))
                self.accepted.append(new)
                self.seen["retries"] += 1

    def cancel(self):
        if run_id := self._some(self.accepted):
            self.cancelled.add(run_id)
            cancel(self.pipeline.context, run_id, "test", "", self.random.choice(list(Propagation)))

    def note_job(self, attempt, shard):
        """A shard that could not start one attempt of a run cannot start another."""
        if (
            attempt not in self.jobs_made
            and not shard.starts_at_once
            and (
                self.happens(0.16)
                or any(
                    each.run_id == attempt.run_id and self.jobs_made[each] is shard for each in self.blocked
                )
            )
        ):
            self.blocked.add(attempt)
        self.jobs_made[attempt] = shard

    def fetch(self):
        if attempt := self._some(self._unblocked, self._job):
            run, earlier = self.pipeline.run(attempt.run_id), self.served.get(attempt.run_id, attempt)
            with suppress(Forbidden):
                serve_payload(self.pipeline.context, run, attempt)
                assert not run.stage.is_final, "a run that had finished got its payload"
                assert earlier == attempt or self._may_be_replaced(run, earlier), (
                    "a run that was to stay moved"
                )
                self.served[attempt.run_id] = attempt

    def report(self):
        """From a Job that there is or has been: a report may be slow on its way."""
        if attempt := self._some(self._unblocked):
            before, result = self.pipeline.run(attempt.run_id), b"%d" % self.random.randrange(10**9)
            is_current = before.attempt.id == attempt and not before.lane
            try:
                is_stored = receive_result(self.pipeline.context, attempt, io.BytesIO(result), 9, "a/b")
            except Forbidden:
                is_stored = False
            else:
                is_open = is_current and (before.attempt.state in LIVE or before.attempt.result_due_at)
                assert is_open, "an attempt that had ended was heard"
            is_cut_short = before.attempt.interruption or (
                before.attempt.replicas and before.attempt.reason_code in CONTAINER_ENDS
            )
            assert is_stored == (is_current and not before.stage.is_final and not is_cut_short), (
                "a report lost to a Job's result, or changed an outcome"
            )
            if is_stored:
                self.results[attempt] = result

    def exit(self):
        if attempt := self._some(self.jobs_made, self._is_running):
            self._end_process(attempt, self.random.choice([0, 0, 0, 3, 3, 1]))

    def evict(self):
        """The algorithm answers SIGTERM with exit code 0."""
        if attempt := self._some(self.jobs_made, self._is_running):
            self.disguises[attempt] = EVICTED
            self._end_process(attempt, 0)
            self.exit_codes[attempt] = None

    def run_out_of_memory(self):
        def may_grow(attempt):
            return self._is_running(attempt) and self.pipeline.run(attempt.run_id).algorithm == "grows"

        if attempt := self._some(self.jobs_made, may_grow):
            self.disguises[attempt] = OUT_OF_MEMORY
            self._end_process(attempt, KILLED)

    def break_or_mend_receiver(self):
        self.receiver.statuses[:] = [] if self.receiver.statuses else [500] * 3

    def delete_job(self):
        if attempt := self._some(self.jobs_made, self._job):
            self.deleted.add(attempt)
            uid = self._job(attempt).uid
            eventually(lambda: self.jobs_made[attempt].remove(attempt.job_name, uid, Propagation.BACKGROUND))

    def pass_time(self):
        self.pipeline.clock.now += self.random.choice([0.5, 1, 2, 5, 20])

    def lose_or_regain(self):
        in_use = sorted(row.shard for row in self._attempts() if row.state in LIVE)
        is_regained = not in_use or (self.lost and self.random.random() < 0.3)
        self.lost = set() if is_regained else self.lost or {self.random.choice(in_use)}

    def drain_or_uncordon(self):
        database = self.pipeline.database
        drained = database.read(shard_queries.cordoned)
        name = next(iter(drained), None) or self.random.choice(sorted(self.pipeline.shards))
        database.write(shard_queries.set_cordon, name, None if drained else Cordon(is_draining=True))

    def settle(self):
        """Once faults stop, every run ends, and nothing is left."""
        self.has_faults, self.lost, was_owed = False, set(), None
        self.receiver.statuses.clear()
        for name in self.pipeline.shards:
            self.pipeline.database.write(shard_queries.set_cordon, name, None)
        for _ in range(3 * len(self.accepted) + 20 + 5 * len(self.blocked)):
            self.pipeline.clock.now += 6
            for worker in self.workers:
                worker.beat()
                for controller in worker.all_controllers():
                    worker.perform(*controller)
            jobs = [job for job in map(self._job, self.jobs_made) if job]
            for job in jobs:
                run = self.pipeline.run(job.attempt.run_id)
                # The Job of an attempt that was withdrawn is for the workers to stop.
                if not job.ended and run.is_live(job.attempt) and job.attempt not in self.blocked:
                    self._let_finish(job.attempt)
            is_open = [run.id for run in self.check() if not run.stage.is_final]
            is_open += [row for row in self._attempts() if row.state != AttemptState.REMOVED]
            if not jobs and not is_open:
                if not (owed := self.pipeline.database.read(deliveries.next_due)):
                    assert self.pipeline.database.read(miscounted_usage) == [], "usage does not add up"
                    return self._check_webhooks()
                # A jump makes the leases lapse, so a sender first gets a turn to store its last answer.
                if owed == was_owed:
                    self.pipeline.clock.now = max(self.pipeline.clock.now, *owed.values())
                was_owed = owed
        raise AssertionError(f"runs or Jobs are stuck: {is_open}, {jobs}")

    def _let_finish(self, attempt):
        self._end_process(attempt, 0)

    def as_reported(self, job):
        if job and job.attempt in self.blocked and not job.ended:
            return structs.replace(job, started=False, condition=NO_CLAIM)
        if job and job.started:  # A process's own times are from the real clock.
            span = self.spans.setdefault(job.attempt, Span("0", self.pipeline.clock.now))
            job = structs.replace(job, spans=(span,))
        disguise = job and job.ended and self.disguises.get(job.attempt)
        return structs.replace(job, **dict([disguise])) if disguise else job

    def pipe_of(self, attempt):
        return self.pipeline.folder / f"{attempt.run_id}-{attempt.number}"

    def rows(self, tx):
        tables = ("runs", "attempts", "history", "deliveries")
        return [sorted(map(repr, tx.execute(sa.text(f"SELECT * FROM {table}")))) for table in tables]

    def _interrupt(self):
        if self.happens(0.01):
            raise Crash
        if self.happens(0.04):  # A stall: brief, or past the leases.
            self.pipeline.clock.now += self.random.choice([0, 0, 3, LEASE_SECONDS + 6])
            for _ in range(self.random.randrange(1, 8)):
                self.step()

    def _latest_retry(self, run_id):
        return self._latest_retry(later) if (later := self.pipeline.run(run_id).retried_by) else run_id

    def _is_running(self, attempt):
        return attempt not in self.blocked and (job := self._job(attempt)) and not job.ended

    @property
    def _unblocked(self):
        return [attempt for attempt in self.jobs_made if attempt not in self.blocked]

    def _job(self, attempt):
        return self.jobs_made[attempt].find(attempt)

    def _end_process(self, attempt, code):
        """After a code that is retried, this waits for the next process, so that a seed decides all."""
        self.exit_codes[attempt], before = code, self._job(attempt)
        self.pipe_of(attempt).write_text(f"{code}\n")

        def has_settled():
            job = self._job(attempt)
            return (job.ended or (job.failures > before.failures and not job.condition)) and job

        job = eventually(has_settled)
        assert job.ended or not before.is_marked_finished, "a run that had finished started again"

    def _some(self, candidates, is_fit=bool):
        fit = [each for each in list(candidates)[-5:] if is_fit(each)]
        return self.random.choice(fit) if fit else None
