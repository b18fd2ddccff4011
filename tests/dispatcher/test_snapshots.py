"""The snapshot of a fleet with many live attempts is reused, within limits that users can rely on."""

import pytest

from nexus.access.rights import Caller
from nexus.admission.capacity import Cordon
from nexus.runs import outcomes
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.runtime.snapshots import ALWAYS_COUNTED, MAX_REUSE_SECONDS
from nexus.service.attempts.reports import receive_outcome
from nexus.service.cancel import cancel
from nexus.store import schema
from nexus.store.queries.fleet import queues
from nexus.store.queries.fleet import shards as shard_queries
from tests.dispatcher.test_queues import flood
from tests.support.manifests import queue
from tests.support.statements import statements

MANY = ALWAYS_COUNTED + 10
NO_SLOT = "Waiting: shard local has no free slot (--local-slots is {})."


def fill(pipeline, live, slots, **fields):
    """Give `live` runs an attempt. Return them, and one more run that the dispatcher has yet to see."""
    pipeline.shard.close()
    pipeline.shard = pipeline.add_shard("local", slots)
    placed = flood(pipeline, live, **fields)
    pipeline.schedule()
    waiting = pipeline.submit(**fields)
    # A reader learns from its first count that the fleet is large, and keeps its second.
    for _ in range(2):
        pipeline.reason(waiting)
    return placed, waiting


def settle(pipeline):
    for _ in range(2):
        pipeline.schedule()


def counts_attempts(seen):
    return any("attempts" in each and "count(" in each for each in seen)


def free_slot_of(pipeline, run_id):
    is_its = schema.attempts.c.run_seq == pipeline.run(run_id).seq
    pipeline.database.write(
        lambda tx: tx.execute(schema.attempts.update().where(is_its).values(state="REMOVED"))
    )


def test_reads_share_one_count_of_a_large_fleet_until_it_expires(pipeline):
    placed, waiting = fill(pipeline, MANY, MANY)

    with statements() as seen:
        assert pipeline.reason(waiting) == NO_SLOT.format(MANY)
        assert pipeline.why(waiting).position == 1
        assert pipeline.reason(placed[0]) == "Its Job is being created on shard local."
    assert not counts_attempts(seen)

    free_slot_of(pipeline, placed[0])
    pipeline.clock.now += MAX_REUSE_SECONDS
    assert pipeline.reason(waiting) == "Waiting: a shard has room, so it waits only for its turn."


def test_a_pause_and_a_cordon_show_at_once(pipeline):
    _, waiting = fill(pipeline, MANY, MANY + 1)

    pipeline.database.write(queues.set_paused, "default", True)
    assert pipeline.reason(waiting) == "Waiting: queue default is paused."
    pipeline.database.write(shard_queries.set_cordon, "local", Cordon(reason="upgrade"))
    assert pipeline.reason(waiting) == "Waiting: queue default is paused; shard local is cordoned (upgrade)."


def test_quota_that_a_cancel_gives_back_shows_at_once(pipeline):
    pipeline.define(queue("tight", maxRunning=MANY))
    placed, waiting = fill(pipeline, MANY, MANY + 1, queue="tight")
    pipeline.lose("local")
    assert "maxRunning" in pipeline.reason(waiting)

    cancel(pipeline.context, placed[0], "test", "", Propagation.ORPHAN)

    assert "maxRunning" not in pipeline.reason(waiting)


def test_a_shared_snapshot_does_not_name_others_runs_to_a_limited_caller(pipeline):
    first = pipeline.start()
    _, waiting = fill(pipeline, MANY, MANY + 1)
    receive_outcome(
        pipeline.context, pipeline.run(first), outcomes.reported("u", "", ""), AttemptId(first, 1)
    )
    pipeline.clock.now += MAX_REUSE_SECONDS

    assert first in pipeline.reason(waiting)
    assert pipeline.explainer.reasons([pipeline.run(waiting)], Caller(None, ())) == [NO_SLOT.format(MANY + 1)]


@pytest.mark.parametrize(("slots", "max_running"), [(MANY + 4, 1000), (1000, MANY + 4)])
def test_rounds_that_reuse_a_count_keep_to_slots_and_quotas(pipeline, slots, max_running):
    pipeline.define(queue("tight", maxRunning=max_running))
    fill(pipeline, MANY, slots, queue="tight")
    pipeline.schedule()
    pipeline.submit(queue="tight")
    pipeline.schedule()

    with statements() as seen:
        later = []
        for _ in range(4):
            later.append(pipeline.submit(queue="tight"))
            pipeline.schedule()

    assert not counts_attempts(seen)
    assert [bool(pipeline.run(each).attempt) for each in later] == [True, True, False, False]


def test_a_small_fleet_reuses_a_freed_slot_at_once(pipeline):
    placed, waiting = fill(pipeline, 2, 2)
    settle(pipeline)

    free_slot_of(pipeline, placed[0])
    pipeline.schedule()

    assert pipeline.run(waiting).attempt


def test_a_round_on_a_reused_count_asks_to_run_again_when_that_expires(pipeline):
    placed, waiting = fill(pipeline, MANY, MANY)
    settle(pipeline)

    free_slot_of(pipeline, placed[0])
    pause = pipeline.scheduler.step()
    assert 0 < pause < 0.01
    pipeline.clock.now += pause
    pipeline.scheduler.step()

    assert pipeline.run(waiting).attempt
