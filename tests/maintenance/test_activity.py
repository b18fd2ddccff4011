from nexus.access.rights import ANYONE
from nexus.maintenance.activity import Sampler
from nexus.runs.accounting.activity import Point
from nexus.runtime.context import AT_ONCE
from nexus.service.fleet.activity import recent_activity
from nexus.store.queries.fleet import activity
from tests.support.endings import fail, succeed


def test_each_end_is_counted_once_in_its_own_step_across_an_outage(pipeline):
    start = int(pipeline.clock())
    pipeline.clock.now += 9.9
    succeed(pipeline, pipeline.submit())
    pipeline.clock.now += 7200
    fail(pipeline, pipeline.submit())
    pipeline.submit(after=(pipeline.start(),))
    pipeline.submit()
    pipeline.clock.now += 5

    for sampler in (Sampler(pipeline.context), Sampler(pipeline.context)):
        while sampler.step() == AT_ONCE:
            pass

    assert pipeline.database.read(activity.by_step, 0, None) == {
        start: Point(completed=1),
        start + 7200: Point(waiting=2, running=1, failed=1),
    }
    assert pipeline.database.read(activity.by_step, 0, ["other"]) == {}


def test_a_step_without_a_sample_is_told_from_an_idle_one(pipeline):
    sampler = Sampler(pipeline.context)
    for seconds in (5, 10, 30, 10, 40):
        pipeline.clock.now += seconds
        while sampler.step() == AT_ONCE:
            pass
    pipeline.clock.now += 40

    shown = recent_activity(pipeline.context, ANYONE, 10)

    assert "".join("x" if each else "." for each in shown.sampled).lstrip(".") == "xx..xx...x..."
    assert shown.counted == 57
