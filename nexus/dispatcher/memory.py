"""Giving the runs that wait the memory that an earlier run of their template turned out to need."""

from functools import partial

from nexus.admission.lanes import parse_lane
from nexus.admission.memory import with_recommended_memory
from nexus.runtime.context import Context
from nexus.store.queries import recommendations
from nexus.store.queries.fleet import queues
from nexus.store.queries.recommendations import MemoryRecommendation
from nexus.store.queries.work import resizing
from nexus.store.transitions.edit import Resize, resize

BATCH = 500


class Recommender:
    """Goes through the runs that were already waiting when a recommendation was made, as in a sweep."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._reached: dict[MemoryRecommendation, int] = {}

    def step(self) -> bool:
        """Return whether there was anything to do."""
        holds = partial(self._context.quarantine.holds, "memory")
        news = [each for each in self._context.database.read(recommendations.news) if not holds(str(each))]
        self._reached = {recommendation: self._reached.get(recommendation, 0) for recommendation in news}
        for recommendation in news:
            self._context.quarantine.handle("memory", [recommendation], str, lambda each: self._spread(*each))
        return bool(news)

    def _spread(self, recommendation: MemoryRecommendation) -> None:
        context = self._context
        waiting, next_seq = context.database.read(
            resizing.unplaced, self._reached[recommendation], BATCH, recommendation.algorithm
        )
        loads, known = context.database.read(queues.loads, []), dict[tuple[str, str], Resize]()
        for configuration_id, key in {(run.configuration_id, run.lane) for run in waiting}:
            configuration, lane = context.configuration(configuration_id), parse_lane(key)
            is_same_version = configuration.spec.container.reference == recommendation.image
            if is_same_version and (
                new := with_recommended_memory(configuration, recommendation.memory, loads[lane.queue].limits)
            ):
                known[configuration_id, key] = Resize(new[0], lane.resized(new[0]).key, new[1])
        if changes := [
            (run, change) for run in waiting if (change := known.get((run.configuration_id, run.lane)))
        ]:
            context.write(resize, changes)
        if next_seq is None:
            context.write(recommendations.mark_spread, recommendation)
        else:
            self._reached[recommendation] = next_seq
