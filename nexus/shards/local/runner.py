"""Plays the Job controller and the kubelet for local Jobs.

The server starts this file once and writes one order per line to it. Each order is forked into a
runner of its own, which owns that Job to its end and needs no server. It imports only the
standard library, so that a fork is cheap.

A Job exists once its folder has a status file, and its runner lives while the folder's lock is
held. The order, which has the credentials, never touches the disk.
"""

import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

STATUS_FILE = "status.json"
LOCK_FILE = "lock"
FINISHED_FILE = "finished"  # The server makes it once the Job's run has finished.

GRACE_SECONDS = 30  # As a pod gets by default.
# Kubernetes pauses 10 s, doubling up to 6 minutes, which is no way to debug on a laptop.
FIRST_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 10
COULD_NOT_START = 128


class Runner:
    def __init__(self, order: dict[str, Any], output: BinaryIO) -> None:
        self._order = order
        self._output = output
        self._status = {"uid": os.urandom(16).hex(), "labels": order["labels"], "runner": os.getpid()}
        self._deadline = time.monotonic() + (order["deadline_seconds"] or float("inf"))
        self._removed = False
        self._wakeups, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._note_removal)

    def publish(self, **changes: Any) -> None:
        self._status |= changes
        draft = Path(self._order["home"], "draft")
        draft.write_text(json.dumps(self._status))
        draft.replace(draft.with_name(STATUS_FILE))
        ring(self._order["bell"], draft.parent.name)

    def run(self) -> None:
        failures, pause = 0, FIRST_PAUSE_SECONDS
        while not self._removed:
            if time.monotonic() >= self._deadline:
                return self._publish_deadline(ended=True)
            if Path(self._order["home"], FINISHED_FILE).exists():
                return self.publish(verdict="out-of-retries", ended=True, message="Its run has finished.")
            code = self._run_once()
            if code is None:
                continue
            if code == 0:
                return self.publish(verdict="succeeded", ended=True)
            if code in self._order["fatal_codes"]:
                return self.publish(verdict="fatal-exit", ended=True, exit_code=code)
            is_transient = code in self._order["transient_codes"]
            failures += not is_transient
            if failures > self._order["retries"]:
                message = f"It failed too often (maximumRetries is {self._order['retries']})."
                return self.publish(verdict="out-of-retries", ended=True, exit_code=code, message=message)
            self.publish(exit_code=code, is_transient=is_transient, failures=failures)
            self._wait(min(time.monotonic() + pause, self._deadline))
            pause = min(pause * 2, MAX_PAUSE_SECONDS)
        return None

    def _run_once(self) -> int | None:
        """The exit code as a container would have it, or None if the process had to be stopped."""
        try:
            process = subprocess.Popen(
                self._order["command"],
                cwd=self._order["folder"],
                env=self._order["environment"],
                stdout=self._output,
                stderr=self._output,
                process_group=0,
            )
        except OSError as error:
            self._output.write(f"{error}\n".encode())
            return COULD_NOT_START
        try:
            self.publish(group=process.pid, exit_code=None, is_transient=False)
            self._wait(self._deadline, process)
            # A machine that shuts down signals both of us, and the command may then exit with code 0.
            if process.returncode is not None and not self._removed:
                return process.returncode if process.returncode >= 0 else 128 - process.returncode
            if not self._removed:
                self._publish_deadline(ended=False)
                _signal_group(process.pid, signal.SIGTERM)
                self._wait(time.monotonic() + GRACE_SECONDS, process)
            return None
        finally:
            kill_job(os.getpid(), process.pid)  # As in a container, all ends with the main process.
            process.wait()

    def _publish_deadline(self, *, ended: bool) -> None:
        message = f"The Job was active for too long (deadlineSeconds is {self._order['deadline_seconds']})."
        self.publish(verdict="out-of-time", ended=ended, message=message)

    def _wait(self, until: float, process: subprocess.Popen[bytes] | None = None) -> None:
        while not self._removed and (process is None or process.poll() is None):
            remaining = until - time.monotonic()
            if remaining <= 0:
                return
            if select.select([self._wakeups], [], [], min(remaining, 3600))[0]:
                os.read(self._wakeups, 64)

    def _note_removal(self, *_: object) -> None:
        self._removed = True


def ring(bell: str | Path, job_name: str) -> None:
    """Tell the server, if one is listening on the pipe, to look at a Job. It also lists them by itself."""
    with suppress(OSError), os.fdopen(os.open(bell, os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
        pipe.write(f"{job_name}\n")


def kill_job(runner: int, group: int) -> None:
    """Kill the command's group and, on Linux, any other in the runner's session, such as `timeout` makes."""
    _signal_group(group, signal.SIGKILL)
    with suppress(FileNotFoundError):
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):  # noqa: PTH208
            try:
                if os.getsid(pid) == runner and (other := os.getpgid(pid)) != runner:
                    _signal_group(other, signal.SIGKILL)
            except ProcessLookupError:
                continue


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group of zombies.
        os.killpg(group, number)


def _become_runner(order: dict[str, Any], created: int) -> None:
    os.setsid()
    home = Path(order["home"])
    home.mkdir(exist_ok=True)
    with (home / LOCK_FILE).open("w") as lock, Path(order["output"]).open("ab", buffering=0) as output:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The command inherits this second lock, which shows that it lives on if its runner is killed.
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # An earlier order for the same Job got here first.
            return
        if (home / STATUS_FILE).exists():
            return
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        runner = Runner(order, output)
        runner.publish()
        os.close(created)
        runner.run()


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Has the kernel reap the runners.
    for line in sys.stdin:
        if not line.endswith("\n"):  # The server died as it wrote.
            return
        answer, created = os.pipe()
        if os.fork() == 0:
            try:
                _become_runner(json.loads(line), created)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(created)
        os.read(answer, 1)  # Returns when the runner closes its end, or dies.
        os.close(answer)
        with suppress(BrokenPipeError):
            os.write(1, b"\n")


if __name__ == "__main__":
    main()
