"""The files in which a local Job's output waits for the server to store it.

The output goes into `NAME.log` until that is full. The rest goes into `NAME.log.new`, which replaces
`NAME.log.old` whenever it is full in turn. So the start and the end stay, in bounded space, even while no
server runs. Each of those two files begins with the offset of its first byte in the whole output.
"""

import os
import struct
from contextlib import suppress
from pathlib import Path

HEADER = struct.Struct("!Q")
MIN_FILE_BYTES = 64 << 10
MAX_UNWRITTEN_BYTES = 1 << 20
DROPPED = b"\n[nexus: Lines were left out here, because the disk was full.]\n"


def later_files(first: Path) -> tuple[Path, Path]:
    return first.with_name(f"{first.name}.new"), first.with_name(f"{first.name}.old")


class Spool:
    """Writes a Job's output, and never fails.

    What a full disk does not take waits in memory, where its end is kept.
    """

    def __init__(self, path: Path, first_bytes: int, later_bytes: int) -> None:
        self.unwritten = bytearray()
        self.is_overflowing = False
        self.is_in_line = False
        self._path = path
        self._later_bytes = later_bytes
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._size, self._max_size = 0, first_bytes  # Both sizes are those of the current file.
        self._written = 0

    def write(self, output: bytes = b"") -> None:
        if output:
            self.unwritten += output
            self.is_in_line = not output.endswith(b"\n")
        with suppress(OSError):
            while self.unwritten:
                if self._is_full():
                    self._rotate()
                count = os.write(self._file, self.unwritten[: self._max_size - self._size])
                del self.unwritten[:count]
                self._size, self._written = self._size + count, self._written + count
        if len(self.unwritten) > MAX_UNWRITTEN_BYTES:
            half = MAX_UNWRITTEN_BYTES // 2
            self.unwritten = bytearray(DROPPED) + self.unwritten[-half:].split(b"\n", 1)[-1]

    def _is_full(self) -> bool:
        """Return whether the file is full.

        It also counts as full at a quarter of the free space, so that it cannot fill a small disk.
        """
        if self._size < MIN_FILE_BYTES or self._size >= self._max_size:
            return self._size >= self._max_size
        disk = os.fstatvfs(self._file)
        return 0 < disk.f_bavail * disk.f_frsize < 4 * self._size

    def _rotate(self) -> None:
        new, old = later_files(self._path)
        with suppress(FileNotFoundError):
            if new.stat().st_size > HEADER.size:
                new.replace(old)
        file = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            os.write(file, HEADER.pack(self._written))
        except OSError:
            os.close(file)
            raise
        os.close(self._file)
        self._file, self._size, self._max_size, self.is_overflowing = file, 0, self._later_bytes, True
