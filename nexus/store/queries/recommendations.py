"""How much memory has proved enough for a template's version, after less did not."""

from collections.abc import Iterable

import msgspec
import sqlalchemy as sa

from nexus.store.database import Transaction
from nexus.store.schema import lessons


class Lesson(msgspec.Struct, frozen=True, array_like=True):
    algorithm: str
    image: str
    memory: int

    @property
    def document(self) -> str:
        return msgspec.json.encode(self).decode()


def learn(tx: Transaction, documents: Iterable[str]) -> None:
    for document in sorted(set(documents)):
        lesson = msgspec.json.decode(document, type=Lesson)
        news = {"memory": lesson.memory, "learnt_at": tx.now, "is_news": True}
        insert = tx.upsert(lessons).values(algorithm=lesson.algorithm, image=lesson.image, **news)
        is_more = lessons.c.memory < lesson.memory
        tx.execute(
            insert.on_conflict_do_update(index_elements=["algorithm", "image"], set_=news, where=is_more)
        )


def memory_for(tx: Transaction, algorithm: str, image: str) -> int | None:
    query = sa.select(lessons.c.memory).where(lessons.c.algorithm == algorithm, lessons.c.image == image)
    return tx.execute(query).scalar()


def news(tx: Transaction) -> list[Lesson]:
    query = sa.select(*lessons.c["algorithm", "image", "memory"]).where(lessons.c.is_news)
    return [Lesson(*row) for row in tx.execute(query)]


def mark_spread(tx: Transaction, lesson: Lesson) -> None:
    is_unchanged = sa.tuple_(*lessons.c["algorithm", "image", "memory"]) == msgspec.structs.astuple(lesson)
    tx.execute(lessons.update().where(is_unchanged).values(is_news=False))


def forget_before(tx: Transaction, cutoff: float) -> None:
    tx.execute(lessons.delete().where(lessons.c.learnt_at < cutoff))
