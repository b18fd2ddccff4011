"""One attempt's output on its way from the thread that reads it to the step that stores it."""

import threading
from collections.abc import Callable

from nexus.runs.records import AttemptId
from nexus.runs.text.logs import LogLimit, split, storable
from nexus.shards.logs import Chunk
from nexus.store.queries.outputs.logs import Addition, End, Piece

MAX_BYTES = 1 << 20
# A last piece that is smaller than this is rewritten with what follows, so that a slow log needs few rows.
SMALL_PIECE_BYTES = 4 << 10


class LogBuffer:
    """Text stays here until it has been committed. A reader that is too far ahead waits."""

    def __init__(self, attempt: AttemptId, end: End, limit: LogLimit, on_news: Callable[[], None]) -> None:
        self.length = end.length  # Of the whole log so far, with what is buffered and what was skipped.
        self.bookmark = end.bookmark
        self.ends_in_gap = False
        self.is_finished = False
        self._attempt = attempt
        self._limit = limit
        self._on_news = on_news
        self._changed = threading.Condition()
        # Each part has its offset in the log. A new part begins where bytes were skipped.
        self._parts: list[tuple[int, bytearray]] = []
        self._unstored = 0
        self.has_news = False
        self._is_in_line = False
        self.is_closed = False
        self._taken = End(end.length)

    def put(self, chunk: Chunk) -> None:
        text = storable(chunk.output)
        with self._changed:
            self._changed.wait_for(lambda: self._unstored < MAX_BYTES or self.is_closed)
            if chunk.starts_line and self._is_in_line:
                text = b"\n" + text
            self.bookmark = chunk.bookmark
            if text:
                if chunk.skipped or not self._parts:
                    self._parts.append((self.length + chunk.skipped, bytearray()))
                self._parts[-1][1].extend(text)
                self.length += chunk.skipped + len(text)
                self._unstored += len(text)
                self._is_in_line, self.ends_in_gap = not text.endswith(b"\n"), chunk.is_gap
            # A new bookmark alone is stored with the last piece, if there is one.
            if self._parts:
                self._announce()

    def finish(self) -> None:
        with self._changed:
            self.is_finished = True
            self._announce()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def addition(self) -> Addition:
        """What there is to store. It is offered again until `note_stored` is called."""
        with self._changed:
            parts = [(start, bytes(text)) for start, text in self._parts]
            self._taken, is_last = End(self.length, self.bookmark), self.is_finished
        pieces = []
        for start, text in parts:
            for part in split(text, self._limit.piece):
                pieces.append(Piece.of(start, part))
                start += len(part)
        return Addition(self._attempt, pieces, self._taken.bookmark, is_last)

    def note_stored(self, addition: Addition) -> None:
        with self._changed:
            if addition.pieces:
                last = addition.pieces[-1]
                keep_from = (
                    last.starts_at if last.ends_at - last.starts_at < SMALL_PIECE_BYTES else last.ends_at
                )
                self._parts = [
                    (max(start, keep_from), text[max(0, keep_from - start) :])
                    for start, text in self._parts
                    if start + len(text) > keep_from
                ]
            self._unstored = sum(len(text) for _, text in self._parts)
            is_current = self._taken == End(self.length, self.bookmark)
            self.has_news = not is_current or self.is_finished != addition.is_last
            self._changed.notify_all()

    def _announce(self) -> None:
        if not self.has_news:
            self.has_news = True
            self._on_news()
