"""Templates and helpers for tests that step the controllers of pools by hand, under a settable clock."""

import os
import signal

from tests.support.manifests import asking, queue
from tests.support.processes import eventually
from tests.support.runners import HandRunner, pooled, runners_of

MANIFESTS = [
    pooled("one", runners={"max": 1}, deadline=100),
    pooled("many"),
    pooled("twice", runners={"max": 1, "maxRuns": 2}),
    pooled("warm", runners={"min": 1, "max": 2}),
    pooled("patient", runners={"max": 1}, retries=1, transient=[75], deadline=3),
    pooled("grows", computeResources=asking(1, "100Mi"), dispatch={"memoryGrowth": {"max": "200Mi"}}),
    pooled("hasty", dispatch={"maxWaitSeconds": 10}),
    queue("tight", maxRunning=1),
    queue("other"),
]


def submit(pipeline, algorithm, count=1, **fields):
    return [pipeline.submit(algorithm, **fields) for _ in range(count)]


def advance(pipeline, seconds=1):
    """Move the clock and run the controllers. It moves in steps, or the gap would look like an outage."""
    for _ in range(max(1, round(seconds / 20))):
        pipeline.clock.now += min(seconds, 20)
        pipeline.clean_up()
        pipeline.supervise()
        pipeline.advance()


def new_runners(pipeline):
    advance(pipeline)
    fresh = (each for each in runners_of(pipeline) if each.shard and not each.heard_at)
    return [HandRunner(pipeline, each.run.attempt.id) for each in fresh]


def end_process(pipeline, runner, number=signal.SIGKILL):
    status = eventually(lambda: (found := pipeline.shard._status(runner.id)).group and found)
    os.kill(status.group, number)
    pipeline.await_job_end(runner.id)
