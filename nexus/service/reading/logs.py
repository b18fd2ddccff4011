"""Reading a run's stored output from attempt to attempt, while more of it may be arriving."""

from nexus.errors import NotFound
from nexus.runs.records import AttemptId, Run
from nexus.runs.stages import UNDER_WAY
from nexus.runs.text.logs import notice
from nexus.runtime.context import Context
from nexus.store.queries import runs
from nexus.store.queries.outputs import logs
from nexus.store.queries.outputs.logs import Piece

# Once an attempt is over, a reader waits this long for more of its log to arrive.
PATIENCE_SECONDS = 30
# Schema 0006 stored only the end of a log: 32 KiB at most, and 200 lines of a pod's.
TAIL_BYTES, TAIL_LINES = 32 << 10, 200

# A position is an attempt's number, and the bytes of its output that have been read.
Position = tuple[int, int]


class Follower:
    def __init__(
        self,
        context: Context,
        run_id: str,
        position: Position | None,
        patience: float = PATIENCE_SECONDS,
        *,
        is_poll: bool = False,
    ) -> None:
        self.position = max(position or (1, 0), (1, 0))
        self.is_done = False
        self.is_idle = False  # No attempt is under way.
        # The run is still going, and all that it has written so far has been read.
        self.is_up_to_date = False
        self.has_finished = False  # The run has its outcome, although its process may still be writing.
        self._database = context.database
        self._run_id = run_id
        self._patience = patience
        self._is_poll = is_poll
        self._waiting_since: float | None = None
        self._is_mid_line = False

    def read(self) -> list[tuple[Position, str]]:
        """Return the next texts, each with the position after it."""
        run = self._database.read(runs.get, self._run_id)
        if run is None:
            raise NotFound(f"There is no run {self._run_id}.")
        self.has_finished = run.stage.is_final
        while True:
            number, offset = self.position
            attempt = AttemptId(run.id, number)
            # This is read before the pieces, or the last piece could be stored between the two reads.
            log = self._database.read(logs.state_of, attempt)
            self.is_idle = self.is_up_to_date = log is None
            if log is None:
                self.is_done = self.has_finished
                return []
            pieces = self._database.read(logs.pieces_after, attempt, offset)
            self.is_up_to_date = log.state in UNDER_WAY and len(pieces) < logs.PIECES_PER_READ
            if pieces:
                self._waiting_since = None
                return [self._advance(piece) for piece in pieces]
            if log.state in UNDER_WAY:
                return []
            if log.needs_log:
                self._waiting_since = self._waiting_since or self._began_to_wait(run, number)
                if self._database.clock() < self._waiting_since + self._patience:
                    return []
                rest = self._notice(
                    f"The end of attempt {number} has not been read from shard {log.shard} yet."
                )
            else:
                rest = "" if offset else self._stored_tail(log.last_lines or "")
            self.position, self._waiting_since = (number + 1, 0), None
            if rest:
                return [(self.position, self._passed_on(rest))]

    def _began_to_wait(self, run: Run, number: int) -> float:
        """A reader who polls is new each time, and so its patience counts from the attempt's end."""
        now, latest = self._database.clock(), run.attempt
        if not (self._is_poll and latest):
            return now
        return (
            latest.assigned_at if latest.id.number > number else latest.ended_at or run.finished_at
        ) or now

    def _advance(self, piece: Piece) -> tuple[Position, str]:
        (number, offset), stored = self.position, piece.text()
        # An attempt's output starts on a line of its own.
        text = "\n" if self._is_mid_line and not offset else ""
        if (missing := piece.starts_at - offset) > 0:
            text = self._notice(f"{missing:,} bytes were left out here, because the log grew too long.")
        if stored is None:
            text += self._notice(f"{piece.ends_at - piece.starts_at:,} bytes are damaged in the database.")
        else:
            text += stored[max(0, -missing) :].decode(errors="replace")
        self.position = number, piece.ends_at
        return self.position, self._passed_on(text)

    def _stored_tail(self, tail: str) -> str:
        may_be_cut = len(tail.encode()) >= TAIL_BYTES or len(tail.splitlines()) == TAIL_LINES
        return self._notice("Only the end of this log was stored.") + tail if may_be_cut else tail

    def _notice(self, sentence: str) -> str:
        return ("\n" if self._is_mid_line else "") + notice(sentence)

    def _passed_on(self, text: str) -> str:
        self._is_mid_line = not text.endswith("\n")
        return text
