"""Limits the number of callers' connections, the size of their heads and their stalls.

Uvicorn limits none of these.
"""

import asyncio
import fcntl
import resource
import sys
import termios
import time
from collections.abc import Iterable
from contextlib import suppress

import structlog
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

log = structlog.get_logger()

MAX_CONNECTIONS = 20_000
MIN_RESERVED_FILES = 256  # These files are kept for the database, the shards and the control loops.
MAX_HEAD_BYTES = 256 << 10
READER_SECONDS = 30  # A caller may read nothing of its response for this long.
PAUSE_SECONDS = 2.5  # This shorter limit applies if such callers together hold too much memory.
WRITER_SECONDS = 120  # A caller may take this long to send a request's head, or pause this long in its body.

_FULL = b"This server has as many connections as it can hold."
_REFUSAL = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n\r\n" + _FULL


def raise_file_limit() -> None:
    """Raise the limit on open files.

    Many systems start a process with 1,024 and let it ask for more. macOS grants only 10,240.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (1 << 16, 10_240):
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


def max_connections() -> int:
    """Return how many connections the file limit allows.

    Each may have a second file open, for an upload or a download.
    """
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    spare = files - max(MIN_RESERVED_FILES, files // 4)
    return MAX_CONNECTIONS if files == resource.RLIM_INFINITY else max(32, min(MAX_CONNECTIONS, spare // 2))


class Connection(HttpToolsProtocol):
    limit = MAX_CONNECTIONS

    _head_bytes = 0
    _unsent = _in_kernel = 0
    _has_news = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._heard_at = self._taken_at = time.monotonic()
        if len(self.connections) > self.limit:
            transport.write(_REFUSAL)
            transport.close()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and self.cycle.scope is self.scope:  # The head of the latest request is complete.
            self._head_bytes, self._has_news = 0, True
        elif self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The address and the headers are longer than {MAX_HEAD_BYTES:,} bytes.")
        else:
            self._head_bytes += len(data)

    def stalled_bytes(self, now: float) -> int:
        """Return the unsent bytes if the caller has read nothing for a few seconds, and otherwise 0.

        Call this every second.
        """
        before, self._unsent = (self._unsent, self._in_kernel), self.transport.get_write_buffer_size()
        self._in_kernel = self._bytes_in_kernel() if self._unsent else 0
        if before != (self._unsent, self._in_kernel) or not self._unsent:
            self._taken_at = now
        if self._has_news or self.flow.read_paused or self._is_served():
            self._heard_at, self._has_news = now, False
        return self._unsent if self._taken_at < now - PAUSE_SECONDS else 0

    def is_overdue(self, now: float) -> bool:
        return now > self._taken_at + READER_SECONDS or now > self._heard_at + WRITER_SECONDS

    def _bytes_in_kernel(self) -> int:
        """Return the bytes in the socket's send buffer.

        The kernel takes more from us only once much of that buffer is free, so a slow reader's progress shows
        only here.
        """
        with suppress(OSError):
            answer = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(answer, sys.byteorder)
        return 0

    def _is_served(self) -> bool:
        """Return whether the connection is waiting for us, or Uvicorn's own idle timer is running."""
        is_answering = self.cycle and not (self.cycle.more_body or self.cycle.response_complete)
        return bool(is_answering or self._unsent or self.timeout_keep_alive_task)


def drop_stalled(connections: Iterable[object], max_stalled_bytes: int) -> None:
    """Drop overdue connections.

    Stalled readers are dropped at once if together they hold more than `max_stalled_bytes`.
    """
    now, held, dropped = time.monotonic(), 0, 0
    for each in [each for each in connections if isinstance(each, Connection)]:
        held += (stalled := each.stalled_bytes(now))
        if each.is_overdue(now) or (stalled and held > max_stalled_bytes):
            each.transport.abort()
            dropped += 1
    if dropped:
        log.info("stalled_connections_dropped", count=dropped)
