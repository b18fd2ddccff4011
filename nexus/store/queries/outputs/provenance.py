"""What attempts have run: an image on a cluster, or a template's files on a local shard."""

from collections.abc import Sequence

import sqlalchemy as sa
from msgspec import Struct

from nexus.store.database import Transaction, in_chunks
from nexus.store.queries.runs import CURRENT_ATTEMPT
from nexus.store.schema import attempts, images, runs, shards

_runner, _of_runner = runs.alias("runner"), attempts.alias("of_runner")
_RAN = (
    sa.select(
        runs.c.id,
        attempts.c.code,
        sa.func.coalesce(attempts.c.image_digest, _of_runner.c.image_digest),
        sa.select(shards.c.is_local).where(shards.c.name == attempts.c.shard).scalar_subquery(),
    )
    .join_from(runs, attempts, CURRENT_ATTEMPT)
    .outerjoin(_runner, _runner.c.id == attempts.c.runner_id)
    .outerjoin(
        _of_runner, (_of_runner.c.run_seq == _runner.c.seq) & (_of_runner.c.number == _runner.c.attempt)
    )
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
)


class Ran(Struct, frozen=True):
    local_version: str | None = None  # A `Version` as JSON.
    image_digest: str | None = None
    is_local: bool | None = None


def of_runs(tx: Transaction, run_ids: Sequence[str]) -> dict[str, Ran]:
    """A run that has had no attempt is left out."""
    return {row[0]: Ran(*row[1:]) for chunk in in_chunks(run_ids) for row in tx.execute(_RAN, {"ids": chunk})}


def latest_digest(tx: Transaction, image: str) -> str | None:
    return tx.execute(sa.select(images.c.digest).where(images.c.reference == image)).scalar()
