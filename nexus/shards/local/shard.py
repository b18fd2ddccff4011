"""The server's side of the local shard. All state is in files, so a restart adopts whatever runs."""

import fcntl
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from nexus.admission.capacity import ShardTerms
from nexus.runs.jobs import JobState, Verdict
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.shards.local import runner
from nexus.shards.local.orders import order_for
from nexus.shards.protocol import NameTaken, ShardUnavailable, Sighting
from nexus.templates.job import Manifest
from nexus.templates.labels import attempt_of

RELIST_SECONDS = 5
STOP_SECONDS = 1
OUTPUT_TAIL_BYTES = 4096


class _Status(msgspec.Struct):
    uid: str
    labels: dict[str, str]
    runner: int
    group: int | None = None
    verdict: Verdict | None = None
    ended: bool = False
    message: str | None = None


class LocalShard:
    def __init__(self, terms: ShardTerms, folder: Path, namespace: str, installation: str) -> None:
        self.terms = terms
        self._namespace = namespace
        self._installation = installation
        self._jobs, self._outputs, self._bell = (
            folder.absolute() / name for name in ("jobs", "output", "bell")
        )
        self._jobs.mkdir(parents=True, exist_ok=True)
        self._outputs.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            os.mkfifo(self._bell)
        self._closed = False
        self._forker: subprocess.Popen[bytes] | None = None
        self._forker_lock = threading.Lock()

    def create(self, job: Manifest, folder: str | None) -> str:
        name = job["metadata"]["name"]
        if (status := self._status(name)) is None:
            order = order_for(job, Path(folder or Path.cwd()), self._namespace)
            paths = {"home": self._jobs / name, "output": self._output(name), "bell": self._bell}
            self._send(order | {key: str(path) for key, path in paths.items()})
            if (status := self._status(name)) is None:
                raise ShardUnavailable(f"the process could not be set up in {self._jobs}")
        if attempt_of(status.labels, self._installation) is None:
            raise NameTaken(name)
        return status.uid

    def find(self, attempt: AttemptId) -> JobState | None:
        return self._state(attempt.job_name)

    def remove(self, attempt: AttemptId, uid: str, propagation: Propagation) -> bool:
        name = attempt.job_name
        home, output = self._jobs / name, self._output(name)
        status = self._status(name)
        if status is None or status.uid != uid:
            return True
        # The locks prove that these process ids are still the Job's, and have not been reused.
        if _is_locked(home / runner.LOCK_FILE):
            with suppress(ProcessLookupError):
                os.kill(status.runner, signal.SIGTERM)
            give_up = time.monotonic() + STOP_SECONDS
            while _is_locked(home / runner.LOCK_FILE):
                if time.monotonic() > give_up:
                    return False
                time.sleep(0.005)
        elif status.group and not status.ended and _is_locked(output):
            runner.kill_job(status.runner, status.group)
        with suppress(FileNotFoundError):
            shutil.rmtree(home)
            if output.stat().st_size == 0:
                output.unlink()
        return True

    def watch(self) -> Iterator[Sighting]:
        # Open for writing too, so that it does not read as closed between one runner and the next.
        with os.fdopen(os.open(self._bell, os.O_RDWR), "rb", buffering=0) as bell:
            ended: set[str] = set()
            next_listing = 0.0
            while not self._closed:
                is_listing = time.monotonic() >= next_listing
                if is_listing:
                    next_listing = time.monotonic() + RELIST_SECONDS
                    present = {home.name for home in self._jobs.iterdir()}
                    ended &= present
                    names = present - ended
                elif select.select([bell], [], [], max(0, next_listing - time.monotonic()))[0]:
                    names = set(bell.read(1 << 16).decode().split())
                else:
                    continue
                jobs = [job for job in map(self._state, names) if job]
                ended.update(job.attempt.job_name for job in jobs if job.ended)
                yield Sighting(jobs, is_listing)

    def close(self) -> None:
        self._closed = True
        runner.ring(self._bell, "")
        with self._forker_lock:
            self._end_forker()

    def _send(self, order: dict[str, object]) -> None:
        """Returns once the Job exists, or has failed to."""
        with self._forker_lock:
            if self._closed:
                raise ShardUnavailable("the server is stopping")
            try:
                self._forker = self._forker or subprocess.Popen(
                    [sys.executable, "-I", "-S", runner.__file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env={"LC_ALL": "C.UTF-8"},
                    start_new_session=True,
                )
                assert self._forker.stdin
                assert self._forker.stdout
                self._forker.stdin.write(msgspec.json.encode(order) + b"\n")
                self._forker.stdin.flush()
                if not self._forker.stdout.readline():
                    raise BrokenPipeError("the process that starts them has died")
            except OSError as error:
                self._end_forker()
                raise ShardUnavailable(f"cannot start processes: {error}") from None

    def _end_forker(self) -> None:
        forker, self._forker = self._forker, None
        if forker:
            with suppress(BrokenPipeError), forker:  # Leaving closes its input, which ends it.
                pass

    def _status(self, name: str) -> _Status | None:
        try:
            return msgspec.json.decode((self._jobs / name / runner.STATUS_FILE).read_bytes(), type=_Status)
        except (
            FileNotFoundError,
            NotADirectoryError,
            msgspec.DecodeError,
        ):  # A power cut can leave it empty.
            return None

    def _state(self, name: str) -> JobState | None:
        status, abandoned = self._status(name), False
        if status and not status.ended and not _is_locked(self._jobs / name / runner.LOCK_FILE):
            status = self._status(name)  # It may have ended between the two looks.
            abandoned = status is not None and not status.ended
        attempt = attempt_of(status.labels, self._installation) if status else None
        if status is None or attempt is None:
            return None
        message = status.message
        if status.verdict not in (None, Verdict.SUCCEEDED) and (tail := self._output_tail(name)):
            message = f"{message}\nIts output ended:\n{tail}"
        return JobState(attempt, status.uid, True, status.verdict, status.ended, abandoned, message)

    def _output(self, name: str) -> Path:
        return self._outputs / f"{name}.log"

    def _output_tail(self, name: str) -> str:
        with suppress(FileNotFoundError), self._output(name).open("rb") as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - OUTPUT_TAIL_BYTES))
            return output.read(OUTPUT_TAIL_BYTES).decode(errors="replace").rstrip()
        return ""


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
