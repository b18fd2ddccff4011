"""The rules of memory growth. A real kernel's kills are in `clusters`."""

import pytest
from msgspec import structs

from nexus.runs.jobs import Condition, JobResult, Reason
from nexus.shards.protocol import WatchUpdate
from nexus.templates.resources import container_resources
from tests.support.endings import succeed
from tests.support.manifests import queue, template


def define(pipeline, *others, **spec):
    resources = {"limits": {"memory": "100Mi"}, "requests": {"memory": "50Mi"}}
    growth = {"memoryGrowth": {"max": "300Mi"}}
    pipeline.define(
        template("big", "exec sleep 600", computeResources=resources, dispatch=growth, **spec), *others
    )


def kill(pipeline, run_id, kind=Reason.OUT_OF_MEMORY, result=JobResult.FATAL_EXIT):
    pipeline.advance()
    job = pipeline.shard.find(pipeline.run(run_id).attempt.id)
    job = structs.replace(
        job, result=result, ended=True, failures=1, condition=Condition(kind, "killed", "", 137)
    )
    for _ in range(2):  # A repeated watch update must change nothing.
        pipeline.supervisor.observe(WatchUpdate([job]))
    pipeline.clean_up()


def memory(pipeline, run_id):
    spec = pipeline.context.configuration(pipeline.run(run_id).configuration_id).spec
    return [side["memory"] for side in container_resources(spec.compute_resources).values()]


def test_memory_doubles_up_to_the_cap_without_spending_retries_or_resetting_the_deadline(pipeline):
    define(pipeline, deadline=1000)
    run_id, sizes = pipeline.start("big"), []

    pipeline.clock.now += 100
    for _ in range(2):
        kill(pipeline, run_id)
        sizes.append(memory(pipeline, run_id))
    kill(pipeline, run_id, result=JobResult.OUT_OF_RETRIES)

    run = pipeline.run(run_id)
    assert sizes == [["200Mi", "100Mi"], ["300Mi", "150Mi"]]
    assert (run.failure_kind, run.attempt.id.number, structs.astuple(run.retry_budget)) == (
        "out-of-memory",
        3,
        (0, 900),
    )
    assert pipeline.history(run_id).count("Attempt 1 ran out of memory at 100Mi. The next gets 200Mi.") == 1


def test_what_proved_enough_goes_to_waiting_and_later_runs_of_that_version_only(pipeline):
    define(pipeline)
    pioneer = pipeline.submit("big")
    kill(pipeline, pioneer)
    waiting, held = pipeline.submit("big"), pipeline.submit("big", not_before=pipeline.clock() + 86_400)
    overrides = (
        b'{"container": {"versionTag": "2"}}',
        b'{"computeResources": {"limits": {"memory": "100Mi"}}}',
    )
    others = [pipeline.submit("big", overrides=each) for each in overrides]
    assert memory(pipeline, waiting)[0] == "100Mi"

    succeed(pipeline, pioneer)
    pipeline.release()

    others += [pipeline.submit("big", overrides=each) for each in overrides]
    for run_id in (waiting, held, pipeline.submit("big")):
        assert memory(pipeline, run_id) == ["200Mi", "100Mi"]
        assert pipeline.history(run_id)[-1].startswith("It starts with 200Mi of memory in place of 100Mi")
    assert [memory(pipeline, run_id)[0] for run_id in others] == ["100Mi"] * 4
    assert pipeline.run(held).lane is None


@pytest.mark.parametrize(("fatal", "stage", "attempts"), [([], "FAILED", 2), ([137], "FAILED", 1)])
def test_another_sigkill_gets_no_memory_and_is_treated_as_its_template_says(pipeline, fatal, stage, attempts):
    define(pipeline, retries=1, fatal=fatal)
    run_id = pipeline.submit("big")

    for _ in range(attempts):
        kill(pipeline, run_id, Reason.EXIT)

    run = pipeline.run(run_id)
    assert (run.stage, run.attempt.id.number, memory(pipeline, run_id)[0]) == (stage, attempts, "100Mi")


def test_it_does_not_grow_beyond_its_queues_quota(pipeline):
    define(pipeline, queue("default", quota={"memory": "99Mi"}))
    run_id = pipeline.submit("big")

    kill(pipeline, run_id)

    assert pipeline.run(run_id).failure_kind == "out-of-memory"
