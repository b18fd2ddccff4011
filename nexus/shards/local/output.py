"""Reads the output that shims have spooled, and deletes it once it is stored."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from nexus.disk import is_locked
from nexus.runs.records import AttemptId
from nexus.runs.text.logs import MAX_TOKEN_BYTES, settled_length
from nexus.shards.local.spool import HEADER, later_files
from nexus.shards.logs import Chunk, LogRequest

READ_BYTES = 256 << 10

_FIRST_FILE = re.compile(r"([0-9a-f-]{36})(?:-(\d+))?\.log")
_PART_OF_WORD = re.compile(rb"[\w.\x80-\xbf-]{0,%d}" % MAX_TOKEN_BYTES)


class _File(NamedTuple):
    starts_at: int  # Both ends are offsets in the whole output.
    ends_at: int
    header_bytes: int
    file: BinaryIO


class Outputs:
    are_files = True

    def __init__(self, folder: Path, jobs: Path) -> None:
        self._folder = folder
        self._jobs = jobs
        folder.mkdir(exist_ok=True)

    def path(self, job_name: str) -> Path:
        return self._folder / f"{job_name}.log"

    def tail(self, job_name: str, size: int) -> str:
        with suppress(OSError), _opened(self.path(job_name)) as files:
            start = max(0, files[-1].ends_at - max(size, 0))
            return _read(files, _first_kept(files, start), size).decode(errors="replace")
        return ""

    def reader(
        self, attempt: AttemptId, uid: str, bookmark: str | None, replicas: int | None = None
    ) -> "OutputReader":
        return OutputReader(self.path(attempt.job_name), int(bookmark or 0))

    def leftovers(self) -> list[AttemptId]:
        names = (_FIRST_FILE.fullmatch(path.name) for path in self._folder.iterdir())
        found = [AttemptId(name[1], int(name[2] or 1)) for name in names if name]
        return [attempt for attempt in found if not (self._jobs / attempt.job_name).exists()]

    def discard(self, attempt: AttemptId) -> None:
        first = self.path(attempt.job_name)
        for path in (*later_files(first), first):
            path.unlink(missing_ok=True)


class OutputReader:
    is_attached = False

    def __init__(self, path: Path, position: int) -> None:
        self.is_complete = False
        self._path = path
        self._position = position

    def read(self, request: LogRequest) -> Iterator[Chunk]:
        is_last = request.is_over and not is_locked(self._path)
        try:
            with _opened(self._path) as files:
                yield from self._chunks(files, request.last_bytes, is_last)
        except FileNotFoundError:
            if is_last:
                yield Chunk.gap("The file with the rest of the output is gone.", str(self._position))
        self.is_complete = is_last

    def interrupt(self) -> None:
        """There is nothing to interrupt, because reading a file never waits."""

    def interrupt_if_stuck(self) -> None:
        """There is nothing to interrupt, because reading a file never waits."""

    def _chunks(self, files: list[_File], last_bytes: int | None, is_last: bool) -> Iterator[Chunk]:
        end = files[-1].ends_at
        while self._position < end:
            start = _first_kept(files, max(self._position, end - (last_bytes or end)))
            if start > self._position and (cut := _PART_OF_WORD.match(_read(files, start, MAX_TOKEN_BYTES))):
                start += cut.end()  # The skipped bytes may be the rest of a token or of a character.
            output = _read(files, start, READ_BYTES)
            if len(output) == READ_BYTES or (start + len(output) == end and not is_last):
                output = output[: settled_length(output)]
            if not output:
                if is_last:
                    yield Chunk.gap("The end of the output was left out, because it grew too long.", str(end))
                return
            skipped, self._position = start - self._position, start + len(output)
            yield Chunk(output, str(self._position), skipped)


@contextmanager
def _opened(first: Path) -> Iterator[list[_File]]:
    """Open the files and yield them in order.

    The newest is opened first, so that a rotation meanwhile cannot hide one.
    """
    with ExitStack() as stack:
        files = []
        for path in later_files(first):
            with suppress(FileNotFoundError):
                file = stack.enter_context(path.open("rb", buffering=0))
                if len(header := file.read(HEADER.size)) == HEADER.size:
                    (start,) = HEADER.unpack(header)
                    files.append(
                        _File(start, start + file.seek(0, os.SEEK_END) - HEADER.size, HEADER.size, file)
                    )
        file = stack.enter_context(first.open("rb", buffering=0))
        files.append(_File(0, file.seek(0, os.SEEK_END), 0, file))
        yield sorted(files, key=lambda each: (each.starts_at, each.ends_at))


def _first_kept(files: list[_File], position: int) -> int:
    """Return the first offset from `position` on whose byte is still in a file."""
    return next((max(each.starts_at, position) for each in files if each.ends_at > position), position)


def _read(files: list[_File], start: int, size: int) -> bytes:
    """Read up to `size` bytes from that offset, as far as the files have them without a gap."""
    output = b""
    for each in files:
        if each.starts_at <= (position := start + len(output)) < each.ends_at:
            count = min(size - len(output), each.ends_at - position)
            output += os.pread(each.file.fileno(), count, position - each.starts_at + each.header_bytes)
    return output
