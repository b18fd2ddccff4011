"""The output of attempts, in compressed pieces that the holder of a shard writes and any server reads.

A piece is addressed by its byte offset in the attempt's whole output, so a reader sees a gap as a jump.
"""

import zlib
from collections.abc import Sequence

import sqlalchemy as sa
from msgspec import Struct

from nexus.runs.records import AttemptId
from nexus.runs.stages import NOT_STARTED, AttemptState
from nexus.runs.text.logs import MAX_PIECE_BYTES, LogLimit
from nexus.store.database import Transaction, in_chunks
from nexus.store.queries.attempts import IS_ATTEMPT, RUN_SEQ, key_of
from nexus.store.schema import attempts, log_pieces, runs

PIECES_PER_READ = 2  # A reader that has stopped holds these in memory.

_OF_ATTEMPT = (log_pieces.c.run_seq == RUN_SEQ) & (log_pieces.c.number == sa.bindparam("of_number"))
_UNFINISHED = (
    sa.select(
        runs.c.id,
        *attempts.c["number", "job_uid", "state", "started_at", "failures", "namespace", "replicas"],
    )
    .join_from(attempts, runs)
    .where(sa.text("needs_log"), attempts.c.shard == sa.bindparam("shard"))  # As in the index's condition.
)
_later = log_pieces.alias("later")
_ENDS = (
    sa.select(runs.c.id, *log_pieces.c["number", "ends_at", "bookmark"])
    .join_from(runs, log_pieces)
    .where(runs.c.id.in_(sa.bindparam("ids", expanding=True)))
    .where(
        ~sa.exists().where(
            _later.c.run_seq == log_pieces.c.run_seq,
            _later.c.number == log_pieces.c.number,
            _later.c.starts_at > log_pieces.c.starts_at,
        )
    )
)
_LAST_PIECES = _ENDS.add_columns(*log_pieces.c["starts_at", "body"])
_TRIM = log_pieces.delete().where(
    _OF_ATTEMPT,
    log_pieces.c.starts_at.between(sa.bindparam("head") - MAX_PIECE_BYTES, sa.bindparam("tail_at") - 1),
    log_pieces.c.ends_at > sa.bindparam("head"),
)
_AFTER = (
    sa.select(*log_pieces.c["starts_at", "ends_at", "body"])
    .where(_OF_ATTEMPT, log_pieces.c.ends_at > sa.bindparam("position", type_=sa.BigInteger))
    .where(log_pieces.c.starts_at > sa.bindparam("position", type_=sa.BigInteger) - MAX_PIECE_BYTES)
    .order_by(log_pieces.c.starts_at)
    .limit(PIECES_PER_READ)
)


class Unfinished(Struct, frozen=True):
    """An attempt whose log has not been stored to its end."""

    attempt: AttemptId
    job_uid: str
    state: AttemptState
    tries: int  # Its Job is known to have had at least this many pods or processes.
    namespace: str | None = None
    replicas: int | None = None


class End(Struct, frozen=True):
    length: int = 0
    bookmark: str | None = None


class Piece(Struct, frozen=True):
    starts_at: int
    ends_at: int
    body: bytes

    @classmethod
    def of(cls, starts_at: int, text: bytes) -> "Piece":
        return cls(starts_at, starts_at + len(text), zlib.compress(text, level=1))

    def text(self) -> bytes | None:
        """Return None if the stored bytes are damaged."""
        try:
            return zlib.decompress(self.body)
        except zlib.error:
            return None


class Addition(Struct, frozen=True):
    attempt: AttemptId
    pieces: Sequence[Piece]  # The first may replace the last stored piece with a longer one.
    bookmark: str | None
    is_last: bool


class LogState(Struct, frozen=True):
    """How far an attempt is, and whether more of its log is to come."""

    shard: str
    state: AttemptState
    needs_log: bool
    last_lines: str | None


def unfinished(tx: Transaction, shard: str) -> list[Unfinished]:
    return [
        Unfinished(
            AttemptId(row.id, row.number),
            row.job_uid,
            AttemptState(row.state),
            max(row.failures, int(bool(row.started_at))),
            row.namespace,
            row.replicas,
        )
        for row in tx.execute(_UNFINISHED, {"shard": shard})
        if row.state not in NOT_STARTED
    ]


def ends(tx: Transaction, which: Sequence[AttemptId]) -> dict[AttemptId, End]:
    return {
        AttemptId(run_id, number): End(length, bookmark)
        for chunk in in_chunks([attempt.run_id for attempt in which])
        for run_id, number, length, bookmark in tx.execute(_ENDS, {"ids": chunk})
    }


def last_pieces(tx: Transaction, run_ids: Sequence[str]) -> dict[AttemptId, tuple[Piece, str | None]]:
    """Return the last piece of each of these runs' attempts, with its bookmark."""
    return {
        AttemptId(run_id, number): (Piece(starts_at, ends_at, body), bookmark)
        for chunk in in_chunks(run_ids)
        for run_id, number, ends_at, bookmark, starts_at, body in tx.execute(_LAST_PIECES, {"ids": chunk})
    }


def add(tx: Transaction, additions: Sequence[Addition], limit: LogLimit) -> None:
    """Adding the same pieces again changes nothing, so a commit in doubt can be repeated."""
    rows = [
        key_of(each.attempt)
        | {"starts_at": piece.starts_at, "ends_at": piece.ends_at, "body": piece.body}
        | {"bookmark": each.bookmark if piece is each.pieces[-1] else None}
        for each in additions
        for piece in each.pieces
    ]
    if rows:
        insert = tx.upsert(log_pieces).values(run_seq=RUN_SEQ, number=sa.bindparam("of_number"))
        replacement = {name: insert.excluded[name] for name in ("ends_at", "body", "bookmark")}
        tx.execute(
            insert.on_conflict_do_update(index_elements=log_pieces.primary_key, set_=replacement), rows
        )
    for each in additions:
        if each.pieces and (length := each.pieces[-1].ends_at) > limit.size:
            tx.execute(_TRIM, key_of(each.attempt) | {"head": limit.head, "tail_at": length - limit.tail})


def state_of(tx: Transaction, attempt: AttemptId) -> LogState | None:
    query = sa.select(*attempts.c["shard", "state", "needs_log", "log_tail"]).where(IS_ATTEMPT)
    row = tx.execute(query, key_of(attempt)).first()
    return LogState(row.shard, AttemptState(row.state), row.needs_log, row.log_tail) if row else None


def pieces_after(tx: Transaction, attempt: AttemptId, position: int) -> list[Piece]:
    return [Piece(*row) for row in tx.execute(_AFTER, key_of(attempt) | {"position": position})]


def not_stored_whole(tx: Transaction, run_ids: Sequence[str]) -> set[AttemptId]:
    """Return these runs' attempts whose log is still being stored, or is stored only as its last lines."""
    query = sa.select(runs.c.id, attempts.c.number).join_from(runs, attempts)
    query = query.where(attempts.c.needs_log | attempts.c.log_tail.is_not(None))
    return {
        AttemptId(*row)
        for chunk in in_chunks(run_ids)
        for row in tx.execute(query.where(runs.c.id.in_(chunk)))
    }
