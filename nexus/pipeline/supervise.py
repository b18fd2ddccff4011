"""Supervise: bring attempts and runs into line with what their shard reports.

It acts on states and not on events, so a report that is lost, late or repeated changes nothing
that the next listing does not put right.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import structlog
import tenacity

from nexus.errors import Unavailable
from nexus.pipeline.context import Context, Duty
from nexus.runs import outcomes
from nexus.runs.jobs import JobState
from nexus.runs.records import AttemptId
from nexus.runs.stages import LIVE, AttemptState, Propagation
from nexus.shards.protocol import Shard, ShardUnavailable, Sighting
from nexus.store import attempts, endings, fleet, launches
from nexus.store.database import Transaction

log = structlog.get_logger()

BATCH = 500


@dataclass
class _Findings:
    ended: endings.Endings = field(default_factory=endings.Endings)
    frees_capacity: bool = False
    strays: list[JobState] = field(default_factory=list)  # Ours, but not the Job of a live attempt.
    unknown: list[JobState] = field(default_factory=list)


class Supervisor:
    def __init__(self, context: Context, shard: Shard) -> None:
        self._context = context
        self._shard = shard
        self._name = shard.terms.name
        self._problem: str | None = fleet.NOT_YET_HEARD_FROM

    def run(self) -> None:
        """Until the shard is closed."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable), wait=tenacity.wait_fixed(1)
        )
        for sighting in self._shard.watch():
            retrying(self.observe, sighting)

    def observe(self, sighting: Sighting) -> None:
        try:
            if sighting.is_listing or sighting.problem:
                self._note_health(sighting.problem)
            strays = self._apply(sighting.jobs)
            if sighting.is_listing or strays:
                self._apply(self._look_up_missing(sighting, strays))
            for job in strays:
                log.info("stray_job_removed", shard=self._name, job=job.attempt.job_name)
                self._shard.remove(job.attempt, job.uid, Propagation.BACKGROUND)
        except ShardUnavailable as error:  # The next listing brings the same Jobs up again.
            log.warning("supervision_postponed", shard=self._name, reason=str(error))

    def _note_health(self, problem: str | None) -> None:
        if problem == self._problem:
            return
        self._context.database.write(fleet.set_problem, self._name, problem)
        self._problem = problem
        if problem:
            log.warning("shard_unreachable", shard=self._name, reason=problem)
        else:
            log.info("shard_ready", shard=self._name)
            self._context.signals.nudge(Duty.SCHEDULE)

    def _apply(self, jobs: Sequence[JobState]) -> list[JobState]:
        strays = []
        for start in range(0, len(jobs), BATCH):
            findings = self._context.database.write(
                _reconcile, self._name, jobs[start : start + BATCH], self._context.keep_jobs_seconds
            )
            self._context.announce(findings.ended)
            if findings.frees_capacity:
                self._context.signals.nudge(Duty.SCHEDULE)
            for job in findings.unknown:
                log.warning("unknown_job_left_alone", shard=self._name, job=job.attempt.job_name)
            strays += findings.strays
        return strays

    def _look_up_missing(self, sighting: Sighting, strays: list[JobState]) -> list[JobState]:
        """A Job may be newer than the listing, so only the shard's own "no" shows that it is gone."""
        seen, displaced = {job.uid for job in sighting.jobs}, {job.attempt for job in strays}
        states = []
        for attempt, uid in self._context.database.read(attempts.with_live_jobs, self._name).items():
            if uid not in seen and (sighting.is_listing or attempt in displaced):
                found = self._shard.find(attempt)
                states.append(found if found and found.uid == uid else JobState(attempt, uid, gone=True))
        return states


def _reconcile(tx: Transaction, shard: str, jobs: Sequence[JobState], keep_jobs_seconds: float) -> _Findings:
    recorded = attempts.lock(tx, list({job.attempt.run_id for job in jobs}))
    findings = _Findings()
    adopted: dict[AttemptId, str] = {}
    live: list[JobState] = []
    for job in jobs:
        attempt = recorded.get(job.attempt)
        if attempt is None or attempt.shard != shard:
            findings.unknown += [] if job.gone else [job]
            continue
        # The watch often sees a Job before its launcher has recorded it.
        uid = (
            adopted.setdefault(job.attempt, job.uid)
            if attempt.state is AttemptState.ASSIGNED
            else attempt.job_uid
        )
        if job.uid != uid:
            findings.strays += [] if job.gone else [job]
        elif attempt.state in LIVE:
            live.append(job)

    started = [
        job.attempt for job in live if job.started and recorded[job.attempt].state is not AttemptState.STARTED
    ]
    going_on = [job for job in live if not (job.verdict or job.gone)]
    launches.record_jobs(tx, adopted)
    attempts.mark_started(tx, started)
    attempts.set_notes(
        tx, {job.attempt: job.message for job in going_on if job.message != recorded[job.attempt].note}
    )
    attempts.mark_ended(tx, [job.attempt for job in live if job.gone], remove_in=0)  # Its pods may be left.
    attempts.mark_ended(tx, [job.attempt for job in live if job.ended], remove_in=keep_jobs_seconds)
    # A run that has reported is already final, so its report beats the Job's verdict.
    verdicts = {job.attempt.run_id: outcome for job in live if (outcome := outcomes.judged(job))}
    findings.ended = endings.finish(tx, verdicts)
    findings.frees_capacity = bool(started or verdicts)
    return findings
