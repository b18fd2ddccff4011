from nexus.maintenance.audit import OVERDUE_SECONDS, audit
from nexus.runs.stages import Propagation
from nexus.service.cancel import cancel


def test_a_job_is_left_over_once_its_removal_is_overdue_and_not_if_it_goes_meanwhile(pipeline, monkeypatch):
    run_id = pipeline.start()
    cancel(pipeline.context, run_id, "test", "", Propagation.BACKGROUND)
    assert audit(pipeline.database, pipeline.shard) == []

    pipeline.clock.now += OVERDUE_SECONDS + 1
    assert [(found.kind, found.run) for found in audit(pipeline.database, pipeline.shard)] == [
        ("leftover-job", run_id)
    ]

    listing = pipeline.shard.inventory()
    pipeline.clean_up()
    monkeypatch.setattr(pipeline.shard, "inventory", lambda: listing)
    assert audit(pipeline.database, pipeline.shard) == []
