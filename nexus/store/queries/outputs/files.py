"""Reading runs' files, and who may use a content."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from nexus.access.rights import Caller
from nexus.runs.files import Content, FileKind, StoredFile
from nexus.runs.records import Run
from nexus.store.database import Transaction, in_chunks, unindexed
from nexus.store.queries.runs import is_visible_to
from nexus.store.schema import contents, files, runs, uploads

_CONTENTS = sa.select(*contents.c["sha256", "size", "key"])


def owner_of(caller: Caller) -> str:
    """Return the name under which the caller's uploads are kept.

    An attempt has uploads of its own, since it may not read what its run's submitter has uploaded.
    """
    return caller.title or ""


def of_run(tx: Transaction, run: Run) -> list[StoredFile]:
    """Return the run's files. Its outputs are its latest attempt's, or those of the run that it reuses."""
    query = sa.select(*files.c["kind", "name", "sha256"], contents.c.size).join_from(
        files, contents, contents.c.sha256 == files.c.sha256
    )
    maker = run.memo_of or run.id
    latest = sa.select(runs.c.attempt).where(runs.c.id == maker).scalar_subquery()
    rows = tx.execute(query.where(files.c.run_id == run.id, files.c.kind != FileKind.OUTPUT)).all()
    outputs = tx.execute(query.where(files.c.run_id == maker, files.c.attempt == latest))
    found = [StoredFile(FileKind(kind), *rest) for kind, *rest in (*rows, *outputs)]
    return sorted(found, key=lambda each: (list(FileKind).index(each.kind), each.name))


def content_of(tx: Transaction, run: Run, sha256: str, kind: FileKind | None = None) -> Content | None:
    """Return the content, if it is that of one of the run's files."""
    is_its_own = sa.exists().where(
        files.c.run_id.in_([run.id, run.memo_of or run.id]), unindexed(files.c.sha256) == sha256
    )
    query = _CONTENTS.where(
        contents.c.sha256 == sha256, is_its_own.where(files.c.kind == kind) if kind else is_its_own
    )
    return _first(tx, query)


def content(tx: Transaction, sha256: str) -> Content | None:
    return _first(tx, _CONTENTS.where(contents.c.sha256 == sha256))


def upload_of(tx: Transaction, owner: str) -> Content | None:
    """Return the content of an owner that has only one."""
    query = _CONTENTS.join_from(uploads, contents, contents.c.sha256 == uploads.c.sha256)
    return _first(tx, query.where(uploads.c.owner == owner).order_by(uploads.c.sha256))


def usable_by(tx: Transaction, caller: Caller, digests: Collection[str]) -> list[Content]:
    """Return the contents that the caller has uploaded, or that belong to a run which it may read."""
    is_uploaded = sa.exists().where(
        uploads.c.sha256 == contents.c.sha256, uploads.c.owner == owner_of(caller)
    )
    is_readable = sa.exists().where(
        files.c.sha256 == contents.c.sha256,
        runs.c.id == files.c.run_id,
        is_visible_to(caller, is_narrowed=True),
    )
    found: list[Content] = []
    for chunk in in_chunks(list(digests)):
        for may_use in (is_uploaded, is_readable):
            if unknown := set(chunk).difference(each.sha256 for each in found[-len(chunk) :]):
                found += (
                    Content(*row)
                    for row in tx.execute(_CONTENTS.where(contents.c.sha256.in_(unknown), may_use))
                )
    return found


def keys_among(tx: Transaction, keys: Sequence[str]) -> set[str]:
    return set(tx.execute(sa.select(contents.c.key).where(contents.c.key.in_(keys))).scalars())


def _first(tx: Transaction, query: sa.Executable) -> Content | None:
    row = tx.execute(query).first()
    return Content(*row) if row else None
