"""The random walk with priorities, a guarantee, preemptible runs, gangs and requeues by hand."""

from contextlib import suppress

from nexus.access.rights import ANYONE
from nexus.errors import Conflict
from nexus.runs.stages import Stage
from nexus.service.requeue import requeue
from nexus.store.queries import runs
from tests.support.manifests import queue, template
from tests.support.processes import eventually
from tests.walk.machine import MANIFESTS, MAX_RUNNING, Machine

# It answers SIGTERM with exit code 0, which must not complete it. In a gang, the walk ends rank 0.
POLITE = """trap 'exit 0' TERM; [ "$RANK" = 1 ] && exit 0
: > "$NEXUS_RUN_ID-$NEXUS_ATTEMPT.ready"
(read code < "$NEXUS_RUN_ID-$NEXUS_ATTEMPT"; exit $code) & wait $!"""


class PreemptionMachine(Machine):
    manifests = (
        queue("tight", maxRunning=MAX_RUNNING, guaranteed={"pods": 1}),
        *MANIFESTS[1:],
        template("polite", POLITE, fatal=[3], dispatch={"preemptible": True}),
        template("urgent", POLITE, fatal=[3], dispatch={"priority": 5}),
        template("gang", POLITE, fatal=[3], retries=1, dispatch={"preemptible": True, "replicas": 2}),
    )
    algorithms = ("polite", "polite", "polite", "gang", "gang", "urgent", "urgent")

    def exit(self):
        if attempt := self._some(self.jobs_made, self._is_running):
            self._end_process(attempt, self.random.choice([0, 1, 1, 3]))

    def weights(self):
        return super().weights() | {self.requeue: 1, self.submit: 5, self.report: 0.7}

    def requeue(self):
        if run_id := self._some(self.accepted, lambda each: self.pipeline.run(each).stage is Stage.RUNNING):
            with suppress(Conflict):
                requeue(self.pipeline.context, ANYONE, self.pipeline.run(run_id), "test")

    def note_job(self, attempt, shard):
        """Wait until it would answer SIGTERM, so that a seed decides all."""
        super().note_job(attempt, shard)
        eventually(lambda: self.pipe_of(attempt).with_suffix(".ready").exists() or not self._job(attempt))

    def _check_change(self, before, run):
        super()._check_change(before, run)
        attempt = run.attempt
        if attempt and attempt.interruption and not (before.attempt and before.attempt.interruption):
            self.seen["preemptions" if attempt.preempted_for else "requeues"] += 1
            assert not attempt.preempted_for or run.algorithm != "urgent", (
                "a run was preempted against its template"
            )
        if attempt and attempt.interruption and run.lane and not before.lane and run.algorithm == "gang":
            had, has = (each.retry_budget.retries if each.retry_budget else 1 for each in (before, run))
            assert had == has, "an interruption cost a retry"

    def _end_process(self, attempt, code):
        super()._end_process(attempt, code)
        self.seen["failed gangs"] += code == 1 and self.pipeline.run(attempt.run_id).algorithm == "gang"

    def _may_be_replaced(self, run, attempt):
        recorded = self.pipeline.database.read(runs.attempts_of, run)
        is_interrupted = any(each.id == attempt and each.interruption for each in recorded)
        return is_interrupted or run.algorithm == "gang" or super()._may_be_replaced(run, attempt)
