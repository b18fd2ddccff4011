"""Memory that learns: more for a run that ran out of it, and for later runs what proved enough."""

import math
from collections.abc import Sequence
from functools import partial

from msgspec import structs

from nexus.admission.lanes import Lane, parse_lane
from nexus.admission.queues import never_within_quota
from nexus.pipeline.context import Context, Duty
from nexus.placement.amounts import Amounts
from nexus.runs.jobs import KILLED, JobState, Trouble, Verdict
from nexus.runs.records import Allowance, Run
from nexus.store import lessons, queues, resizing, restarts, runs
from nexus.store.lessons import Lesson
from nexus.store.resizing import Change
from nexus.store.restarts import Restart
from nexus.templates import memory
from nexus.templates.configuration import Configuration
from nexus.templates.job import full_allowance

BATCH = 500


def taught(
    configuration: Configuration, enough: int | None, limits: Amounts
) -> tuple[Configuration, str] | None:
    """With the line for the run's history. None if the lesson changes nothing."""
    size = memory.capped(configuration.spec, enough) if enough and memory.learns(configuration) else None
    if not size or never_within_quota("", limits, larger := memory.resized(configuration, size)):
        return None
    before = memory.in_units(memory.limit_of(configuration.spec))
    why = "an earlier run of this version ran out with less"
    return larger, f"It starts with {memory.in_units(size)} of memory in place of {before}: {why}."


class Teacher:
    """Goes through the runs that were waiting already when a lesson was learnt, as most of a sweep is."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reached: dict[Lesson, int] = {}

    def step(self) -> bool:
        """True if it has done something."""
        holds = partial(self._context.quarantine.holds, "memory")
        news = [each for each in self._context.database.read(lessons.news) if not holds(str(each))]
        self._reached = {lesson: self._reached.get(lesson, 0) for lesson in news}
        for lesson in news:
            self._context.quarantine.handle("memory", [lesson], str, lambda each: self._spread(*each))
        return bool(news)

    def _spread(self, lesson: Lesson) -> None:
        context = self._context
        waiting, next_seq = context.database.read(
            resizing.unplaced, self._reached[lesson], BATCH, lesson.algorithm
        )
        loads, known = context.database.read(queues.loads, []), dict[tuple[str, str], Change]()
        for configuration_id, key in {(run.configuration_id, run.lane) for run in waiting}:
            configuration, lane = context.configuration(configuration_id), parse_lane(key)
            is_same_version = configuration.spec.container.reference == lesson.image
            if is_same_version and (new := taught(configuration, lesson.memory, loads[lane.queue].limits)):
                known[configuration_id, key] = Change(
                    new[0], structs.replace(lane, shape=new[0].shape).key, new[1]
                )
        if changes := [
            (run, change) for run in waiting if (change := known.get((run.configuration_id, run.lane)))
        ]:
            context.write(resizing.change_unplaced, changes)
        if next_seq is None:
            context.write(lessons.mark_spread, lesson)
        else:
            self._reached[lesson] = next_seq


def restart_killed(context: Context, shard: str, jobs: Sequence[JobState]) -> list[JobState]:
    """Return the Jobs as they are to be judged. A restarted one's attempt is no longer live, so it is not."""
    killed = [job for job in jobs if _was_killed(job)]
    if not killed:
        return list(jobs)
    by_id = context.database.read(runs.get_many, [job.attempt.run_id for job in killed])
    planned, spent = [], set()
    for job in killed:
        run = by_id.get(job.attempt.run_id)
        if not (run and run.is_live(job.attempt) and run.attempt and run.attempt.shard == shard):
            continue
        restart = _plan(context, run, job, run.attempt.launched_at)
        if restart and restart.allowance.retries < 0:
            spent.add(job.uid)
        elif restart:
            planned.append(restart)
    if planned:
        context.write(restarts.restart, planned)
        context.signals.nudge(Duty.SCHEDULE)
        context.signals.nudge(Duty.CLEAN_UP, shard)
    return [
        structs.replace(job, verdict=Verdict.OUT_OF_RETRIES, message=None) if job.uid in spent else job
        for job in jobs
    ]


def _was_killed(job: JobState) -> bool:
    if not job.setback or job.gone or job.verdict in (Verdict.SUCCEEDED, Verdict.OUT_OF_TIME):
        return False
    if job.is_marked_finished:
        return False
    is_sigkill = job.verdict is Verdict.FATAL_EXIT and job.setback.exit_code == KILLED
    return is_sigkill or job.setback.kind is Trouble.OUT_OF_MEMORY


def _plan(context: Context, run: Run, job: JobState, launched_at: float | None) -> Restart | None:
    """Only for a Job whose SIGKILL Kubernetes was told to leave to us."""
    configuration, now = context.configuration(run.configuration_id), context.database.clock()
    spec, number = configuration.spec, job.attempt.number
    had = run.allowance or full_allowance(spec)
    seconds = had.seconds and math.ceil(had.seconds - (now - (launched_at or now)))
    if not (size := memory.next_size(spec)) or (seconds is not None and seconds <= 0):
        return None
    if job.setback and job.setback.kind is Trouble.OUT_OF_MEMORY:
        before, configuration = memory.limit_of(spec), memory.resized(configuration, size)
        limits = context.database.read(queues.loads, [])[run.queue].limits
        if never_within_quota(run.queue, limits, configuration):
            return None
        news = f"ran out of memory at {memory.in_units(before)}. The next gets {memory.in_units(size)}."
        failures = max(0, job.failures - 1)  # The kill itself costs no retry.
        lesson = (
            Lesson(run.algorithm, spec.container.reference, size) if memory.learns(configuration) else None
        )
    elif KILLED in spec.error_handling_behaviour.fatal_exit_codes:
        return None
    else:
        news = f"exited with code {KILLED}, but not for want of memory. It is retried as it was."
        failures, lesson = max(1, job.failures), None
    lane = Lane.of(run.queue, configuration, run.depth)
    return Restart(
        job,
        Change(configuration, lane.key, f"Attempt {number} {news}"),
        Allowance(had.retries - failures, seconds),
        lesson,
    )
