"""Stores how much memory has proved enough for a template's version, after less was not enough."""

from collections.abc import Iterable

import msgspec
import sqlalchemy as sa

from nexus.store.database import Transaction
from nexus.store.schema import recommendations


class MemoryRecommendation(msgspec.Struct, frozen=True, array_like=True):
    algorithm: str
    image: str
    memory: int

    @property
    def document(self) -> str:
        return msgspec.json.encode(self).decode()


def recommend(tx: Transaction, documents: Iterable[str]) -> None:
    for document in sorted(set(documents)):
        recommendation = msgspec.json.decode(document, type=MemoryRecommendation)
        news = {"memory": recommendation.memory, "learnt_at": tx.now, "is_news": True}
        insert = tx.upsert(recommendations).values(
            algorithm=recommendation.algorithm, image=recommendation.image, **news
        )
        is_more = recommendations.c.memory < recommendation.memory
        tx.execute(
            insert.on_conflict_do_update(index_elements=["algorithm", "image"], set_=news, where=is_more)
        )


def memory_for(tx: Transaction, algorithm: str, image: str) -> int | None:
    query = sa.select(recommendations.c.memory).where(
        recommendations.c.algorithm == algorithm, recommendations.c.image == image
    )
    return tx.execute(query).scalar()


def news(tx: Transaction) -> list[MemoryRecommendation]:
    query = sa.select(*recommendations.c["algorithm", "image", "memory"]).where(recommendations.c.is_news)
    return [MemoryRecommendation(*row) for row in tx.execute(query)]


def mark_spread(tx: Transaction, recommendation: MemoryRecommendation) -> None:
    is_unchanged = sa.tuple_(*recommendations.c["algorithm", "image", "memory"]) == msgspec.structs.astuple(
        recommendation
    )
    tx.execute(recommendations.update().where(is_unchanged).values(is_news=False))


def forget_before(tx: Transaction, cutoff: float) -> None:
    tx.execute(recommendations.delete().where(recommendations.c.learnt_at < cutoff))
