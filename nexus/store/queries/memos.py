"""Finding the result that a new run may reuse."""

from collections.abc import Mapping

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.stages import Stage
from nexus.store.database import Transaction, in_chunks
from nexus.store.schema import runs


class Memo(Struct, frozen=True):
    key: str
    since: float | None  # None if the run is to be made afresh, and only offers its result to later ones.


class Earlier(Struct, frozen=True):
    id: str
    finished_at: float
    has_stored_result: bool
    result_uri: str | None


def recall(tx: Transaction, memo_by_run: Mapping[str, Memo]) -> dict[str, Earlier]:
    """The latest reported result under each run's key, if that is recent enough."""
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
        .with_for_update(read=True, key_share=True)  # So that it is not deleted before this run refers to it.
    )
    latest = {
        key: Earlier(*fields)
        for chunk in in_chunks(list({key for key, _ in asking.values()}))
        for key, *fields, stage in tx.execute(query.where(runs.c.memo_key.in_(chunk)))
        if stage == Stage.COMPLETED  # Not in SQL, where it could lead the planner to the index of stages.
    }
    return {
        run_id: latest[key]
        for run_id, (key, since) in asking.items()
        if key in latest and latest[key].finished_at >= since
    }
