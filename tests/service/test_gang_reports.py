import asyncio

import pytest

from nexus.errors import Unavailable
from nexus.runs.records import AttemptId
from nexus.service.attempts import gang_reports
from nexus.store.schema import leases


@pytest.mark.parametrize(("is_renewing", "is_lost"), [(True, False), (False, False), (True, True)])
def test_a_report_is_let_through_only_while_a_live_worker_hears_from_the_shard(
    pipeline, monkeypatch, is_renewing, is_lost
):
    def renew():
        pipeline.clock.now += 3
        pipeline.database.write(lambda tx: tx.execute(leases.update().values(expires_at=tx.now + 15)))

    async def sleep(_):
        if is_renewing:
            renew()

    attempt = AttemptId(pipeline.start(), 1)
    renew()
    if is_lost:
        pipeline.lose("local")
    monkeypatch.setattr(gang_reports.asyncio, "sleep", sleep)

    waiting = gang_reports.await_news(pipeline.context, attempt)

    if is_renewing and not is_lost:
        assert asyncio.run(waiting) is None
    else:
        with pytest.raises(Unavailable, match="No worker is watching"):
            asyncio.run(waiting)
