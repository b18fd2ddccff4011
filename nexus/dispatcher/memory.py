"""Giving the runs that wait the memory that an earlier run of their template turned out to need."""

from functools import partial

from msgspec import structs

from nexus.admission.lanes import parse_lane
from nexus.admission.memory import taught
from nexus.runtime.context import Context
from nexus.store.queries import recommendations
from nexus.store.queries.fleet import queues
from nexus.store.queries.recommendations import Lesson
from nexus.store.transitions import resizing
from nexus.store.transitions.resizing import Change

BATCH = 500


class Teacher:
    """Goes through the runs that were waiting already when a lesson was learnt, as most of a sweep is."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reached: dict[Lesson, int] = {}

    def step(self) -> bool:
        """True if it has done something."""
        holds = partial(self._context.quarantine.holds, "memory")
        news = [each for each in self._context.database.read(recommendations.news) if not holds(str(each))]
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
            context.write(recommendations.mark_spread, lesson)
        else:
            self._reached[lesson] = next_seq
