"""What must hold after every step of the walk."""

from collections import Counter
from contextlib import contextmanager

import sqlalchemy as sa

from nexus.runs.jobs import KILLED, Condition, JobResult, Reason
from nexus.runs.stages import HOLDING_CAPACITY, LIVE, AttemptState, Stage
from nexus.store.queries import history, runs
from nexus.store.queries.fleet import shards as shard_queries
from nexus.templates import memory

SLOTS = 3
MAX_RUNNING = 1
STATES = list(AttemptState)
EVICTED = "result", JobResult.INTERRUPTED
OUT_OF_MEMORY = "condition", Condition(Reason.OUT_OF_MEMORY, "killed", "", KILLED)


class Invariants:
    """Compares the database with what the `Machine`, which inherits these checks, has done and seen."""

    def check(self):
        assert self.broken is None, self.broken
        with self.remembering_failure():
            self._check_limits()
            listed = self._check_runs()
            for worker in self.workers:
                assert not worker.context.quarantine.sizes(), (
                    "a controller raised an error, and set a row aside"
                )
            return listed

    @contextmanager
    def remembering_failure(self):
        """A stage in which the worker has stalled may swallow it."""
        try:
            yield
        except AssertionError as error:
            self.broken = str(error)
            raise

    def _check_limits(self):
        holding = [row for row in self._attempts() if row.state in HOLDING_CAPACITY]
        held = {
            load.terms.name: load.held.total() for load in self.pipeline.database.read(shard_queries.loads)
        }
        assert +Counter(held) == Counter(row.shard for row in holding for _ in range(row.replicas or 1)), (
            "the slots in use are not the attempts"
        )
        assert all(row.number == row.attempt for row in holding), "a run has two live attempts"
        roots = [row for row in holding if row.depth == 0]  # Children may borrow.
        slots = Counter(row.shard for row in roots for _ in range(row.replicas or 1))
        assert max(slots.values(), default=0) <= SLOTS, "more attempts than slots"
        in_tight = sum(row.queue == "tight" and row.state in LIVE for row in roots)
        assert in_tight <= MAX_RUNNING, "a queue is over its limit"

    def _check_runs(self):
        listed = self.pipeline.all_runs()
        stored = {run.id: run for run in listed}
        assert stored.keys() == set(self.accepted), "an accepted run was lost"
        for run, reason in zip(listed, self.pipeline.explainer.reasons(listed), strict=True):
            if run != (before := self.last_seen.get(run.id, None)):
                self._check_change(before or run, run)
                self.last_seen[run.id] = run
            assert bool(reason) != run.stage.is_final, "a waiting run has no reason"
            if run.parent and stored[run.parent.run_id].refuses_children:
                assert run.stage.is_final, "a child escaped the end of its parent"
        return listed

    def _check_change(self, before, run):
        if before.stage.is_final:
            outcomes = [(each.stage, each.finished_at, each.failure_cause) for each in (before, run)]
            assert outcomes[0] == outcomes[1], "a final stage changed"
        assert (before.stage, run.stage) != (Stage.RUNNING, Stage.BUFFERED), "a stage went back"
        assert self.pipeline.database.read(history.of_run, run.id)[-1].stage is run.stage, "the history lags"
        was_waiting, is_waiting = (each.lane or each.gated_lane for each in (before, run))
        if before.attempt and not was_waiting and (is_waiting or before.attempt.id != run.attempt.id):
            assert before.is_live(before.attempt.id), "an attempt that had ended was replaced"
            assert not before.stage.is_final, "a run that had finished was moved"
            assert self._may_be_replaced(run, before.attempt.id) or not before.attempt.started_at, (
                "a run that was to stay moved"
            )
            disguise = self.disguises.get(before.attempt.id)
            self.seen[{EVICTED: "evictions", OUT_OF_MEMORY: "growths", None: "moves"}[disguise]] += 1
            self.seen["blocked moves"] += before.attempt.id in self.blocked
        if run.attempt and not before.attempt:
            stages = self.pipeline.stages(*self.after[run.id])
            is_due = self.pipeline.clock.now >= (run.not_before or 0)
            assert is_due, "a run that was held got a shard"
            assert set(stages) <= {Stage.COMPLETED}, "a run that was held got a shard"
            self.seen["holds"] += bool(stages or run.not_before)
        if before.attempt and before.attempt.id == run.attempt.id:
            assert STATES.index(before.attempt.state) <= STATES.index(run.attempt.state), (
                "an attempt went back"
            )
            assert before.attempt.job_uid in (None, run.attempt.job_uid), "an attempt got a second Job"
        if run.stage.is_final and not before.stage.is_final:
            self._check_outcome(run)

    def _check_outcome(self, run):
        result, attempt = self.pipeline.database.read(runs.result, run.id), run.attempt and run.attempt.id
        is_earned = {
            Stage.COMPLETED: self.results.get(attempt) == result.body
            if result
            else self.exit_codes.get(attempt) == 0,
            Stage.FAILED: attempt in self.deleted
            if run.failure_kind == "job-deleted"
            else self.exit_codes.get(attempt) or attempt in self.blocked,
            Stage.CANCELLED: run.id in self.cancelled or run.parent,
            Stage.SCHEDULING_FAILED: attempt in self.blocked
            or any(
                stage.is_final and stage is not Stage.COMPLETED
                for stage in self.pipeline.stages(*self.after[run.id])
            ),
        }
        assert is_earned.get(run.stage), (
            f"nothing that happened to its last attempt explains a run's end: {run}"
        )
        if run.failure_kind == Reason.OUT_OF_MEMORY:
            spec = self.pipeline.context.configuration(run.configuration_id).spec
            assert not memory.next_size(spec), "a run failed that could have had more memory"

    def _check_webhooks(self):
        told = {(call.data["id"], call.data["stage"]) for call in self.receiver.calls}
        assert told == {(run.id, run.stage) for run in self.pipeline.all_runs() if run.webhook}, (
            "the webhooks are not the runs' ends"
        )
        self.seen["webhooks"] += len(told)

    def _may_be_replaced(self, run, attempt):
        return run.algorithm == "relaunches" or attempt in self.disguises

    def _attempts(self):
        query = sa.text(
            "SELECT number, shard, state, attempt, depth, runs.queue, replicas "
            "FROM attempts JOIN runs ON seq = run_seq"
        )
        return self.pipeline.database.read(lambda tx: tx.execute(query).all())
