"""Resumes reading a pod's log where the last read stopped.

Kubernetes has no offsets: a read can only start at a whole second. It can put a timestamp before each line,
though, so a place in a log is the newest timestamp so far and the bytes read since that first appeared.
"""

import re
from datetime import datetime

from nexus.runs.text.logs import settled_length

LONG_LINE_BYTES = 64 << 10

_STAMP = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)(?= )")


def time_of(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


class Cursor:
    """Takes one response of the kubelet, part by part, and returns the new output without timestamps."""

    def __init__(self, stamp: str, offset: int) -> None:
        self.stamp, self.offset = stamp, offset
        self.first_stamp = ""  # This is the timestamp of the first new line.
        self.has_found_place = not stamp
        self._is_seeking = bool(stamp)
        self._to_skip = 0
        self._is_in_line = False
        self._unread = b""

    @property
    def kubelet_error(self) -> str:
        """Return the kubelet's error, if any.

        The kubelet reports one with status 200, as a last line that has no timestamp.
        """
        is_output = self._is_in_line or _STAMP.match(self._unread) or self._unread[:1].isdigit()
        return "" if is_output else self._unread[:300].decode(errors="replace")

    def feed(self, data: bytes) -> bytes:
        self._unread += data
        if self._is_seeking:
            self._seek()
        if self._to_skip and (skipped := self._unread[: self._to_skip]):
            self._to_skip -= len(skipped)
            self._unread, self._is_in_line = self._unread[len(skipped) :], not skipped.endswith(b"\n")
        if self._is_seeking:
            return b""
        end = self._unread.rfind(b"\n") + 1
        if not end and len(self._unread) > LONG_LINE_BYTES:
            end = settled_length(self._unread)
        return self._take(end)

    def finish(self) -> bytes:
        """Return a last line that has no line break, once the container has ended."""
        return b"" if self._is_seeking or self.kubelet_error else self._take(len(self._unread))

    def _seek(self) -> None:
        """Skip the lines before our place. A newer line in place of ours means that the file was rotated."""
        unread, at, wanted = self._unread, 0, self.stamp.encode()
        while at < len(unread):
            stamp = None if self._is_in_line else _STAMP.match(unread, at)
            if stamp and stamp[0] >= wanted:
                self._is_seeking, self.has_found_place = False, stamp[0] == wanted
                self._to_skip = self.offset if self.has_found_place else 0
                break
            end = unread.find(b"\n", at) + 1
            if not (end or self._is_in_line) and len(unread) - at < LONG_LINE_BYTES:
                break
            at, self._is_in_line = end or len(unread), not end
        self._unread = unread[at:]

    def _take(self, end: int) -> bytes:
        block, self._unread = self._unread[:end], self._unread[end:]
        if not block:
            return b""
        lines = block.split(b"\n")
        continued = [lines.pop(0)] if self._is_in_line else []
        self._is_in_line = not block.endswith(b"\n")
        self.offset += len(block)
        if first := lines and _STAMP.match(lines[0]):
            self.first_stamp = self.first_stamp or first[0].decode()
        # Standard output and error are timestamped separately, so the last line need not be the newest.
        newest = _STAMP.match(max(lines, default=b""))
        if newest and newest[0].decode() > self.stamp:
            self.stamp = newest[0].decode()
            self.offset = len(block) - (b"\n" + block).find(b"\n" + newest[0])
        return b"\n".join(continued + [line.partition(b" ")[2] for line in lines])
