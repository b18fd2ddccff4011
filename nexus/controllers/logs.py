"""Collect logs: copy the output of a shard's Jobs into the database, where any server can read it.

Threads read into buffers, and each step stores what all of them hold. No step waits for a shard. A log that
has passed its limit is only sampled, at a bounded speed, so output without end costs little.
"""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

import structlog

from nexus.controllers.log_buffer import LogBuffer
from nexus.errors import Unavailable
from nexus.runs.records import AttemptId
from nexus.runs.stages import LIVE, AttemptState
from nexus.runs.text.logs import notice
from nexus.runtime.context import AT_ONCE, Context, Controller, Pause
from nexus.shards.logs import Chunk, LogReader, LogRequest
from nexus.shards.protocol import Shard, ShardUnavailable
from nexus.store.queries.outputs import logs
from nexus.store.queries.outputs.logs import Addition, End, Unfinished
from nexus.store.queries.work.removals import Removal
from nexus.store.transitions.attempts.observe import store_logs

log = structlog.get_logger()

# Each stream takes a thread, a connection, and one of the 128 inotify instances that a node has by default.
MAX_STREAMS = 64
MAX_QUIET_STREAMS = 48  # The rest are kept for pods that are new or that write much.
BUSY_BYTES = 64 << 10  # A log that grows by this much within BUSY_SECONDS counts as busy for as long.
BUSY_SECONDS = 20
MAX_POLLS = 256  # At most this many polls are under way or queued.
FILE_POLL_SECONDS = 0.3
POD_POLL_SECONDS = 5
SHARE_OF_CALLS = 0.1  # Launches and cancels must not wait for the shard's rate limit because of polls.
BYTES_PER_SECOND_BEYOND_LIMIT = 256 << 10
BYTES_PER_TRANSACTION = 4 << 20
MAX_RETRY_SECONDS = 30
STOP_PATIENCE_SECONDS = 1
TRIES_BEFORE_REMOVAL = 3
GIVE_UP_SECONDS = 300
LEFTOVERS_SECONDS = 600


@dataclass
class _Log:
    row: Unfinished
    buffer: LogBuffer
    reader: LogReader | None = None
    request: LogRequest | None = None  # Set while a thread reads.
    due_at: float = 0
    failures: int = 0
    caught_up_in: AttemptState | None = None  # The attempt's state at the start of the last whole read.
    over_since: float | None = None
    busy_until: float = field(default_factory=lambda: time.monotonic() + BUSY_SECONDS)
    sample: tuple[float, int] = (0, 0)  # A recent time, and the log's length then.

    @property
    def is_followed(self) -> bool:
        return (request := self.request) is not None and request.follow


class LogCollector:
    def __init__(self, context: Context, shard: Shard, polls: Executor) -> None:
        self._context = context
        self._shard = shard
        self._name = shard.terms.name
        self._polls = polls
        self._logs: dict[AttemptId, _Log] = {}
        # For each attempt, this is when the removal of its Job began to wait for the log.
        self._awaited_since: dict[AttemptId, float] = {}
        self._leftovers_due_at = 0.0
        self._is_closed = False

    def step(self) -> Pause:
        self._refresh()
        has_more = self._store()
        pause = self._start_reads()
        self._discard_leftovers()
        return AT_ONCE if has_more else pause

    def lets_go(self, removal: Removal) -> bool:
        """Return whether the log allows its Job to be deleted. A Job that is to stop waits 1 s at most."""
        if self._shard.logs.are_files or not removal.needs_log:
            return True
        now, each = self._context.database.clock(), self._logs.get(removal.attempt)
        patience = GIVE_UP_SECONDS if removal.has_ended else STOP_PATIENCE_SECONDS
        if now >= self._awaited_since.setdefault(removal.attempt, now) + patience:
            return True
        if each and each.reader:
            has_had_last_read = each.caught_up_in not in (None, *LIVE) and not each.buffer.is_finished
            if each.reader.is_attached or has_had_last_read or each.failures >= TRIES_BEFORE_REMOVAL:
                return True
        self._notify()
        return False

    def close(self) -> None:
        """Abandon all reads. The next holder of the shard's lease goes on from what is stored."""
        self._is_closed = True
        for each in list(self._logs.values()):
            _abandon(each)

    def _refresh(self) -> None:
        context = self._context
        rows = {row.attempt: row for row in context.database.read(logs.unfinished, self._name)}
        for attempt in self._logs.keys() - rows.keys():
            _abandon(self._logs.pop(attempt))
        for attempt in set(self._awaited_since) - rows.keys():
            del self._awaited_since[attempt]
        new = [attempt for attempt in rows if attempt not in self._logs]
        ends = context.database.read(logs.ends, new) if new else {}
        for attempt in new:
            buffer = LogBuffer(attempt, ends.get(attempt, End()), context.log_limit, self._notify)
            self._logs[attempt] = _Log(rows[attempt], buffer)
        for attempt, row in rows.items():
            each = self._logs[attempt]
            if each.row.state is not row.state:
                each.due_at = 0
            each.row = row

    def _store(self) -> bool:
        """Return whether so much was stored that readers may be waiting."""
        context, size, additions = self._context, 0, list[Addition]()
        for attempt, each in list(self._logs.items()):
            if each.buffer.has_news and not context.quarantine.holds("logs", attempt.job_name):
                additions.append(addition := each.buffer.addition())
                self._logs[attempt] = self._logs.pop(attempt)  # The others come first in the next step.
                size += sum(piece.ends_at - piece.starts_at for piece in addition.pieces)
                if size >= BYTES_PER_TRANSACTION:
                    break
        stored = context.quarantine.handle("logs", additions, lambda each: each.attempt.job_name, self._add)
        for addition in stored:
            self._logs[addition.attempt].buffer.note_stored(addition)
            if addition.is_last:
                del self._logs[addition.attempt]
                self._discard(addition.attempt)
        if any(self._logs[each.attempt].buffer.has_news for each in stored if not each.is_last):
            self._notify()
        return size >= BYTES_PER_TRANSACTION // 4

    def _add(self, additions: Sequence[Addition]) -> None:
        self._context.write_together(store_logs, additions, self._context.log_limit)

    def _start_reads(self) -> Pause:
        now, unfinished = (
            time.monotonic(),
            [each for each in self._logs.values() if not each.buffer.is_finished],
        )
        streams = [each for each in unfinished if each.is_followed]
        polls = sum(each.request is not None for each in unfinished) - len(streams)
        for each in unfinished:
            _note_growth(each, now)
        self._tend(streams, now)
        due = [each for each in unfinished if each.request is None and each.due_at <= now]
        for each in sorted(due, key=lambda each: (each.row.state in LIVE, -each.busy_until)):
            request = self._request(each, len(streams), now)
            if request.follow:
                each.request = request
                streams.append(each)
                threading.Thread(target=self._read, args=[each, request], name="log", daemon=True).start()
            elif polls < MAX_POLLS:
                each.request, polls = request, polls + 1
                self._polls.submit(self._read, each, request)
        if polls and (self._shard.logs.are_files or polls >= MAX_POLLS):
            return FILE_POLL_SECONDS
        next_due = min((each.due_at for each in unfinished if each.request is None), default=math.inf)
        return max(next_due - now, 0.1) if next_due - now < 1 else None

    def _tend(self, streams: Sequence[_Log], now: float) -> None:
        quiet = sorted((each for each in streams if each.busy_until < now), key=lambda each: each.busy_until)
        for each in quiet[: max(0, len(streams) - MAX_QUIET_STREAMS)]:
            if each.reader:
                each.reader.interrupt()
        for each in streams:
            if each.reader:
                each.reader.interrupt_if_stuck()

    def _request(self, each: _Log, streams: int, now: float) -> LogRequest:
        state, limit = each.row.state, self._context.log_limit
        is_over = state in (AttemptState.ENDED, AttemptState.REMOVED)
        is_beyond_limit = each.buffer.length > limit.size
        is_urgent = each.busy_until > now or state not in LIVE
        has_room = streams < (MAX_STREAMS if is_urgent else MAX_QUIET_STREAMS)
        # Even a log beyond its limit is followed while its Job is being stopped, to get its last words.
        wants_stream = not (self._shard.logs.are_files or is_over or (is_beyond_limit and state in LIVE))
        return LogRequest(
            follow=wants_stream and has_room,
            last_bytes=limit.tail if is_beyond_limit else None,
            is_over=is_over,
            is_removed=state is AttemptState.REMOVED,
            tries=each.row.tries,
        )

    def _read(self, each: _Log, request: LogRequest) -> None:
        """Runs in a thread of its own. Whatever goes wrong here concerns this log only."""
        row, length, problem = each.row, each.buffer.length, "its process has not ended"
        try:
            is_whole = self._copy(each, request)
            each.failures, each.caught_up_in = 0, row.state if is_whole else None
            pause = self._pause_after(each, request, each.buffer.length - length) if is_whole else 0
        except Exception as error:
            if not each.failures and not self._is_closed:
                is_expected = isinstance(error, ShardUnavailable | Unavailable | OSError)
                log.warning(
                    "log_not_read", job=row.attempt.job_name, reason=str(error), exc_info=not is_expected
                )
            each.failures, problem = each.failures + 1, str(error)
            pause = min(0.25 * 2 ** min(each.failures, 10), MAX_RETRY_SECONDS)
        if request.is_over and not each.buffer.is_finished:
            self._give_up_if_due(each, problem)
        has_moved_on = each.row.state is not row.state
        each.due_at, each.request = 0 if has_moved_on else time.monotonic() + pause, None
        if not each.buffer.is_finished and (has_moved_on or request.follow or row.state not in LIVE):
            self._notify()

    def _copy(self, each: _Log, request: LogRequest) -> bool:
        """Return False if the read was cut short because the log has just passed its limit."""
        row, buffer = each.row, each.buffer
        reader = each.reader = each.reader or self._shard.within(row.namespace).logs.reader(
            row.attempt, row.job_uid, buffer.bookmark, row.replicas
        )
        for chunk in reader.read(request):
            buffer.put(chunk)
            has_passed_limit = buffer.length > self._context.log_limit.size and not request.last_bytes
            if has_passed_limit or buffer.is_closed:
                return False
        if reader.is_complete:
            self._finish(each)
        return True

    def _pause_after(self, each: _Log, request: LogRequest, growth: int) -> float:
        if request.is_over or self._shard.logs.are_files:
            pause = FILE_POLL_SECONDS
        elif request.follow:
            pause = 1  # Until the next pod starts, a read costs no call.
        else:
            pause = max(POD_POLL_SECONDS, len(self._logs) / (self._shard.calls_per_second * SHARE_OF_CALLS))
        if request.last_bytes:
            return max(pause, min(growth, request.last_bytes) / BYTES_PER_SECOND_BEYOND_LIMIT)
        return 0 if growth > BUSY_BYTES and not self._shard.logs.are_files else pause

    def _give_up_if_due(self, each: _Log, problem: str) -> None:
        now = self._context.database.clock()
        each.over_since = each.over_since or now
        if now >= each.over_since + GIVE_UP_SECONDS:
            each.buffer.put(
                Chunk.gap(f"The rest of the log could not be read: {problem}", each.buffer.bookmark)
            )
            self._finish(each)

    def _finish(self, each: _Log) -> None:
        if each.buffer.ends_in_gap:
            try:
                progress = self._context.database.read(logs.state_of, each.row.attempt)
            except Unavailable:
                return
            if progress and progress.last_lines:
                text = notice("These were its last lines.") + progress.last_lines
                each.buffer.put(Chunk(text.encode(), each.buffer.bookmark))
        each.buffer.finish()

    def _discard_leftovers(self) -> None:
        """Delete the output that a crash, a stray Job or a deleted run has left on the shard."""
        if time.monotonic() < self._leftovers_due_at:
            return
        self._leftovers_due_at = time.monotonic() + LEFTOVERS_SECONDS
        if leftovers := self._shard.logs.leftovers():
            wanted = self._context.database.read(logs.not_stored_whole, [each.run_id for each in leftovers])
            for attempt in set(leftovers) - wanted:
                self._discard(attempt)

    def _discard(self, attempt: AttemptId) -> None:
        try:
            self._shard.logs.discard(attempt)
        except OSError as error:
            log.warning("output_not_deleted", job=attempt.job_name, reason=str(error))

    def _notify(self) -> None:
        if not self._is_closed:
            self._context.notifier.notify(Controller.LOGS, self._name)


def _note_growth(each: _Log, now: float) -> None:
    sampled_at, length = each.sample
    if each.buffer.length - length >= BUSY_BYTES:
        each.busy_until, each.sample = now + BUSY_SECONDS, (now, each.buffer.length)
    elif now - sampled_at > BUSY_SECONDS:
        each.sample = now, each.buffer.length


def _abandon(each: _Log) -> None:
    each.buffer.close()
    if each.reader:
        each.reader.interrupt()
