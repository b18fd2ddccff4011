"""Finding the result that a new run may reuse."""

from collections.abc import Mapping

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.stages import Stage
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries.outputs import provenance
from nexus.store.schema import runs


class Memo(Struct, frozen=True):
    key: str
    # This is None if the run is to be computed afresh, and only offers its result to later runs.
    since: float | None
    image_digest: str | None = None  # A result that another image under the same tag made is not reused.


class Earlier(Struct, frozen=True):
    id: str
    finished_at: float
    has_stored_result: bool
    result_uri: str | None


def recall(tx: Transaction, memo_by_run: Mapping[str, Memo]) -> dict[str, Earlier]:
    """Return the latest reported result under each run's key, if that result is recent enough."""
    asking = {
        run_id: (memo.key, memo.since) for run_id, memo in memo_by_run.items() if memo.since is not None
    }
    if not asking:
        return {}
    query = (
        sa.select(runs.c.memo_key, *(runs.c[name] for name in Earlier.__struct_fields__), runs.c.stage)
        .where(runs.c.finished_at >= min(since for _, since in asking.values()))
        .where(runs.c.has_stored_result | runs.c.result_uri.is_not(None))
        .order_by(runs.c.memo_key, runs.c.finished_at)
        # The lock keeps the result from being deleted before this run refers to it.
        .with_for_update(read=True, key_share=True)
    )
    latest = {
        key: Earlier(*fields)
        for chunk in in_chunks(list({key for key, _ in asking.values()}))
        for key, *fields, stage in tx.execute(query.where(runs.c.memo_key.in_(chunk)))
        # This test is not in SQL, where it could lead the planner to the index of stages.
        if stage == Stage.COMPLETED
    }
    recent = {
        run_id: latest[key]
        for run_id, (key, since) in asking.items()
        if key in latest and latest[key].finished_at >= since
    }
    with_image = {run_id: each.id for run_id, each in recent.items() if memo_by_run[run_id].image_digest}
    ran = provenance.of_runs(tx, list(set(with_image.values())))
    return {
        run_id: each
        for run_id, each in recent.items()
        if ran.get(each.id, provenance.Ran()).image_digest in (None, memo_by_run[run_id].image_digest)
    }
