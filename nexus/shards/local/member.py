"""One process of a local Job, with the pipe from which its output is read. Only a gang has several."""

import os
import subprocess
from typing import Any

COULD_NOT_START = 128
LAST_LINES_BYTES = 4096
READ_BYTES = 1 << 20
MAX_LINE_BYTES = 64 << 10


def rank_prefix(rank: int) -> bytes:
    return b"[rank %d] " % rank


class Member:
    def __init__(self, spec: dict[str, Any], folder: str, output_lock: int, rank: int | None) -> None:
        self.rank = rank
        self.exit_code: int | None = None  # It is as a container would have it.
        self.last_lines = b""
        self._unfinished_line = b""
        pipe, sink = os.pipe()
        os.set_blocking(pipe, False)
        self.pipe: int | None = pipe
        self.process: subprocess.Popen[bytes] | None = None
        try:
            self.process = subprocess.Popen(
                spec["command"],
                cwd=folder,
                env=spec["environment"],
                stdout=sink,
                stderr=sink,
                process_group=0,
                pass_fds=[output_lock],
            )
        except (OSError, ValueError) as error:
            os.write(sink, f"{error}\n".encode()[:LAST_LINES_BYTES])
            self.exit_code = COULD_NOT_START
        finally:
            os.close(sink)

    def note_exit(self, status: int) -> None:
        assert self.process
        code = self.process.returncode = os.waitstatus_to_exitcode(status)
        self.exit_code = code if code >= 0 else 128 - code

    def read(self, *, is_last: bool = False) -> bytes:
        """Return new output. One read takes all that a pipe can hold."""
        if self.pipe is None:
            return b""
        try:
            output = os.read(self.pipe, READ_BYTES)
            is_last = is_last or not output
        except BlockingIOError:
            output = b""
        if is_last:
            os.close(self.pipe)
            self.pipe = None
        return output if self.rank is None else self._with_rank(self.rank, output)

    def _with_rank(self, rank: int, output: bytes) -> bytes:
        """Pass on whole lines only, since the members share one log."""
        self.last_lines = (self.last_lines + output)[-LAST_LINES_BYTES:]
        *lines, rest = (self._unfinished_line + output).split(b"\n")
        if rest and (self.pipe is None or len(rest) > MAX_LINE_BYTES):
            lines, rest = [*lines, rest], b""
        self._unfinished_line = rest
        return b"".join(rank_prefix(rank) + line + b"\n" for line in lines)
