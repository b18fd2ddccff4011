"""The supervisor's handle on its child process."""

from __future__ import annotations

import os
import re
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from .. import bundle, messages, usage
from ..variables import SCRATCH_FOLDER

READ_BYTES = 64 << 10
MAX_READS = 32  # Together these take all that a pipe can hold, and end even if something keeps writing.
EXIT_SECONDS = 1
STACK_SECONDS, STACK_GAP_SECONDS = 1, 0.05
# Installing requirements, or fetching and importing what a run needs, may take so long.
PREPARE_SECONDS = 3600

_OUR_FRAME = re.compile(rf'^  File "<({bundle.PACKAGE}|string>).*\n?', re.MULTILINE)
_OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


class Child:
    """The child process. It leads a process group, so whatever the function starts is stopped with it."""

    def __init__(self) -> None:
        self.began_at = time.time()
        self.ready_by = self.began_at + PREPARE_SECONDS
        self.is_ready = False
        self.code: dict[str, Any] | None = None
        self.peak_bytes: int | None = None  # It is known once the process has ended.
        self.runs_done = 0
        self.exit_code: int | None = None  # It is negative after a signal.
        self._oom_kills = _count_oom_kills()
        self._unread = b""
        (its_runs, self._runs), (self.answers, its_answers) = os.pipe(), os.pipe()
        self.output, its_output = os.pipe()
        self._stacks, its_stacks = os.pipe()
        self._scratch = os.path.join(os.environ[SCRATCH_FOLDER], os.urandom(4).hex())
        for pipe in (its_runs, its_answers, its_stacks):
            os.set_inheritable(pipe, True)
        for pipe in (self.answers, self.output, self._stacks, its_stacks):
            os.set_blocking(pipe, False)
        self._id = os.posix_spawn(
            sys.executable,
            [sys.executable, *bundle.arguments("child", *map(str, (its_runs, its_answers, its_stacks)))],
            {**os.environ, SCRATCH_FOLDER: self._scratch},
            file_actions=[(os.POSIX_SPAWN_DUP2, its_output, 1), (os.POSIX_SPAWN_DUP2, its_output, 2)],
            setpgroup=0,
        )
        # The other ends of the pipes that we read stay open, or a closed one would always seem readable.
        self._pipes = [self.answers, self.output, self._stacks, its_answers, its_output, its_stacks]
        os.close(its_runs)

    def send(self, run: dict[str, Any]) -> None:
        message = messages.encode(run)
        with suppress(BrokenPipeError):  # It has just died, which `reap` will show.
            while message:
                message = message[os.write(self._runs, message) :]

    def read_answers(self) -> list[tuple[str, Any]]:
        self._unread += _read(self.answers)
        found = []
        while len(self._unread) >= (end := messages.HEADER_BYTES + messages.length_of(self._unread)):
            found.append(messages.decode(self._unread[messages.HEADER_BYTES : end]))
            self._unread = self._unread[end:]
        return found

    def read_stack(self) -> str:
        """Return where each of its threads is, without the runner's own frames."""
        _read(self._stacks)
        with suppress(ProcessLookupError):
            os.kill(self._id, signal.SIGURG)
        dump, give_up_at = b"", time.monotonic() + STACK_SECONDS
        while (
            time.monotonic() < give_up_at
            and select.select([self._stacks], [], [], STACK_GAP_SECONDS if dump else STACK_SECONDS)[0]
        ):
            dump += _read(self._stacks)
        threads = dump.decode(errors="replace").replace(f"{self._scratch}/code/", "").split("\n\n")
        # The thread that sends progress reports is ours too, and is known by its function in `reporting`.
        own = "\n\n".join(each for each in threads if "in _send_for_ever" not in each)
        return _OUR_FRAME.sub("", own).strip()

    def read_output(self) -> bytes:
        return _read(self.output)

    def reap(self) -> None:
        """Collect every process that has ended. In a container, orphans are handed to the supervisor."""
        with suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                if ended[0] == self._id:
                    self.peak_bytes = ended[2].ru_maxrss * usage.PEAK_UNIT
                    self.exit_code = os.waitstatus_to_exitcode(ended[1])

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._id, number)

    def end(self, *, gently: bool) -> bytes:
        """End the child and its group, and return their last output. `gently` lets exit handlers run."""
        os.close(self._runs)
        self._await_exit(EXIT_SECONDS * gently)
        self.signal(signal.SIGKILL)
        self._await_exit(EXIT_SECONDS)
        output = self.read_output()
        for pipe in self._pipes:
            os.close(pipe)
        shutil.rmtree(self._scratch, ignore_errors=True)
        return output

    def _await_exit(self, seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while self.exit_code is None and time.monotonic() < give_up_at:
            time.sleep(0.002)
            self.reap()

    def cause_of_death(self) -> dict[str, Any]:
        """Return the `error` of a report, with the exit code as a container would have it."""
        code = self.exit_code or 0
        if code >= 0:
            return {"cause": f"Its process exited with code {code}.", "exitCode": code}
        if code == -signal.SIGKILL and _count_oom_kills() > self._oom_kills:
            return {"cause": "It ran out of memory.", "exitCode": 128 - code, "kind": "out-of-memory"}
        name = signal.strsignal(-code)
        return {"cause": f"Its process was killed by signal {-code} ({name}).", "exitCode": 128 - code}


def _read(pipe: int) -> bytes:
    parts = []
    try:
        for _ in range(MAX_READS):
            parts.append(os.read(pipe, READ_BYTES))
            if len(parts[-1]) < READ_BYTES:
                break
    except BlockingIOError:
        pass
    return b"".join(parts)


def _count_oom_kills() -> int:
    """Read how many processes the kernel has killed in this container, under either version of cgroups."""
    for path in _OOM_COUNTERS:
        with suppress(OSError), open(path) as counters:
            if found := re.search(r"^oom_kill (\d+)", counters.read(), re.MULTILINE):
                return int(found[1])
    return 0
