"""The server's side of the local shard. All state is in files, so a restart adopts whatever runs."""

import math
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
from typing import Self

import msgspec
import structlog

from nexus.admission.capacity import ShardTerms
from nexus.disk import is_full, is_locked
from nexus.runner.variables import CACHE_FOLDER, SCRATCH_FOLDER
from nexus.runs.accounting.usage import Span
from nexus.runs.jobs import Condition, JobResult, JobState, Reason
from nexus.runs.records import AttemptId, Usage
from nexus.runs.stages import Propagation
from nexus.runs.text.logs import LogLimit
from nexus.shards.local import shim, tree
from nexus.shards.local.member import LAST_LINES_BYTES
from nexus.shards.local.output import Outputs
from nexus.shards.local.process_spec import process_spec_of
from nexus.shards.protocol import (
    TICK_SECONDS,
    AnyJob,
    NameTaken,
    NodeReport,
    OutdatedJob,
    ShardUnavailable,
    WatchUpdate,
)
from nexus.templates.jobs.labels import ASSIGNED_AT, attempt_of, is_outdated
from nexus.templates.jobs.render import Manifest

log = structlog.get_logger()

RELIST_SECONDS = 5
STOP_SECONDS = 1
START_SECONDS = 10

# Python starts without its site packages, which is faster, so it has to be told where this package is.
_FORK_SERVER = f"import sys; sys.path.append(sys.argv[1]); from {shim.__name__} import main; main()"


class _Status(msgspec.Struct):
    uid: str
    labels: dict[str, str]
    shim: int = msgspec.field(name="runner")
    group: int | None = None
    result: JobResult | None = msgspec.field(default=None, name="verdict")
    ended: bool = False
    message: str | None = None
    exit_code: int | None = None  # This is the exit code of the last try, unless another has begun.
    is_transient: bool = False
    failures: int = 0
    unwritten: str = ""  # This is the end of the output, if the disk was too full to take it.
    usage: Usage | None = None
    spans: tuple[Span, ...] = ()
    rank: int | None = None  # This member of a gang was the first to fail.
    last_lines: str = ""  # These are that member's own.


class LocalShard:
    object_cache = None
    starts_at_once = True
    calls_per_second = math.inf

    def __init__(
        self,
        terms: ShardTerms,
        folder: Path,
        namespace: str,
        installation: str,
        log_limit: LogLimit = LogLimit(),  # noqa: B008
    ) -> None:
        self.terms = terms
        self._namespace = namespace
        self._installation = installation
        self._jobs, self._notification_pipe = folder.absolute() / "jobs", folder.absolute() / "bell"
        self._cache = folder.absolute() / "cache"
        self._jobs.mkdir(parents=True, exist_ok=True)
        self.logs = Outputs(folder.absolute() / "output", self._jobs)
        self._file_sizes = {"first_file_bytes": log_limit.size, "later_file_bytes": log_limit.tail}
        self._unreadable: set[str] = set()
        with suppress(FileExistsError):
            os.mkfifo(self._notification_pipe)
        self._closed = False
        self._fork_server: subprocess.Popen[bytes] | None = None
        self._fork_server_lock = threading.Lock()

    def within(self, namespace: str | None) -> Self:
        """Processes have no namespaces."""
        return self

    def create(self, job: Manifest, folder: str | None) -> str:
        name = job["metadata"]["name"]
        if (status := self._status(name)) is None:
            ours = {CACHE_FOLDER: self._cache, SCRATCH_FOLDER: self._jobs / name / "scratch"}
            spec = process_spec_of(job, Path(folder or Path.cwd()), self._namespace, ours)
            paths = {
                "home": self._jobs / name,
                "output": self.logs.path(name),
                "bell": self._notification_pipe,
            }
            self._send(spec | self._file_sizes | {key: str(path) for key, path in paths.items()})
            if (status := self._status(name)) is None:
                cause = ": its disk is full" if is_full(self._jobs) else ""
                raise ShardUnavailable(f"the process could not be set up in {self._jobs}{cause}")
        if attempt_of(status.labels, self._installation) is None:
            raise NameTaken(name)
        if is_outdated(status.labels.get(ASSIGNED_AT), job["metadata"]["labels"].get(ASSIGNED_AT)):
            raise OutdatedJob(status.uid)
        return status.uid

    def refusal(self) -> str | None:
        return None

    def find(self, attempt: AttemptId) -> JobState | None:
        return self._state(attempt.job_name)

    def mark_finished(self, attempt: AttemptId, uid: str) -> bool:
        if (status := self._status(attempt.job_name)) and status.uid == uid:
            try:
                (self._jobs / attempt.job_name / shim.FINISHED_FILE).touch()
            except OSError as error:
                raise ShardUnavailable(str(error)) from None
            shim.notify_server(self._notification_pipe, attempt.job_name)
        return True

    def interrupt(self, attempt: AttemptId, uid: str) -> None:
        home = self._jobs / attempt.job_name
        if (status := self._status(home.name)) and status.uid == uid and not status.ended:
            try:
                (home / shim.INTERRUPTED_FILE).touch()
            except OSError as error:
                raise ShardUnavailable(str(error)) from None
            if is_locked(home / shim.LOCK_FILE):
                # The signal only wakes the shim, which then sees the file.
                tree.send([status.shim], signal.SIGCHLD)

    def inventory(self) -> list[AnyJob]:
        jobs = []
        for home in self._jobs.iterdir():
            with suppress(OSError):
                if status := self._status(home.name):
                    jobs.append(AnyJob(home.name, status.uid, status.labels, status.ended))
        return jobs

    def remove(self, name: str, uid: str, propagation: Propagation) -> bool:
        home, output = self._jobs / name, self.logs.path(name)
        status = self._status(name)
        if status is None or status.uid != uid:
            return True
        # The locks prove that these process ids are still the Job's, and have not been reused.
        if is_locked(home / shim.LOCK_FILE):
            with suppress(ProcessLookupError):
                os.kill(status.shim, signal.SIGTERM)
            give_up = time.monotonic() + STOP_SECONDS
            while is_locked(home / shim.LOCK_FILE):
                if time.monotonic() > give_up:
                    return False
                time.sleep(0.005)
        elif status.group and not status.ended and is_locked(output):
            tree.send(tree.processes(status.shim), signal.SIGKILL)
        with suppress(FileNotFoundError):
            shutil.rmtree(home)
        self._drop_cached_files()
        return True

    def _drop_cached_files(self) -> None:
        """The files may be of runs that have been deleted, so they stay only while there are Jobs."""
        with self._fork_server_lock, os.scandir(self._jobs) as jobs:
            if not any(jobs):
                shutil.rmtree(self._cache / "files", ignore_errors=True)

    def watch(self) -> Iterator[WatchUpdate]:
        # The pipe is opened for writing too, so that it does not read as closed between one shim and the
        # next.
        with os.fdopen(os.open(self._notification_pipe, os.O_RDWR), "rb", buffering=0) as notification_pipe:
            news = select.poll()  # `select.select` refuses a file whose number is above 1,023.
            news.register(notification_pipe, select.POLLIN)
            ended: set[str] = set()
            next_listing = 0.0
            while not self._closed:
                is_listing = time.monotonic() >= next_listing
                if is_listing:
                    next_listing = time.monotonic() + RELIST_SECONDS
                    present = {home.name for home in self._jobs.iterdir()}
                    ended &= present
                    names = present - ended
                    self._unreadable &= present
                elif news.poll(TICK_SECONDS * 1000):
                    names = set(notification_pipe.read(1 << 16).decode(errors="replace").split())
                else:
                    names = set()
                jobs = [job for job in map(self._state_if_readable, names) if job]
                ended.update(job.attempt.job_name for job in jobs if job.ended)
                yield WatchUpdate(jobs, is_listing)

    def watch_nodes(self) -> Iterator[NodeReport]:
        return iter(())

    def close(self) -> None:
        self._closed = True
        shim.notify_server(self._notification_pipe, "")
        with self._fork_server_lock:
            self._end_fork_server()

    def _send(self, spec: dict[str, object]) -> None:
        """Send a process spec to the fork server, and return once the Job exists or has failed to."""
        with self._fork_server_lock:
            if self._closed:
                raise ShardUnavailable("the server is stopping")
            try:
                self._fork_server = self._fork_server or subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _FORK_SERVER, Path(__file__).parents[3]],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env={"LC_ALL": "C.UTF-8"},
                    start_new_session=True,
                )
                assert self._fork_server.stdin
                assert self._fork_server.stdout
                self._fork_server.stdin.write(msgspec.json.encode(spec) + b"\n")
                self._fork_server.stdin.flush()
                answer = select.poll()
                answer.register(self._fork_server.stdout, select.POLLIN)
                if not answer.poll(START_SECONDS * 1000):
                    self._fork_server.kill()
                    raise TimeoutError(f"the process that starts them gave no answer in {START_SECONDS} s")
                if not self._fork_server.stdout.readline():
                    raise BrokenPipeError("the process that starts them has died")
            except OSError as error:
                self._end_fork_server()
                raise ShardUnavailable(f"cannot start processes: {error}") from None

    def _end_fork_server(self) -> None:
        fork_server, self._fork_server = self._fork_server, None
        if fork_server:
            # Leaving the block closes the fork server's input, which ends it.
            with suppress(BrokenPipeError), fork_server:
                pass

    def _status(self, name: str) -> _Status | None:
        try:
            return msgspec.json.decode((self._jobs / name / shim.STATUS_FILE).read_bytes(), type=_Status)
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeDecodeError):
            # A power cut can leave the file empty.
            return None

    def _state_if_readable(self, name: str) -> JobState | None:
        """Return None for an unreadable Job.

        The supervisor asks again for a Job that a listing lacks, and then sets only that Job aside.
        """
        try:
            return self._state(name)
        except Exception as error:
            if name not in self._unreadable:
                self._unreadable.add(name)
                log.warning("job_unreadable", shard=self.terms.name, job=name, reason=repr(error))
            return None

    def _state(self, name: str) -> JobState | None:
        status, abandoned = self._status(name), False
        if status and not status.ended and not is_locked(self._jobs / name / shim.LOCK_FILE):
            status = self._status(name)  # The Job may have ended between the two checks.
            abandoned = status is not None and not status.ended
        attempt = attempt_of(status.labels, self._installation) if status else None
        if status is None or attempt is None:
            return None
        return JobState(
            attempt,
            status.uid,
            True,
            status.result,
            status.ended,
            abandoned,
            status.message,
            self._condition(name, status),
            status.failures,
            (self._jobs / name / shim.FINISHED_FILE).exists(),
            status.labels.get(ASSIGNED_AT),
            usage=status.usage,
            spans=status.spans,
        )

    def _condition(self, name: str, status: _Status) -> Condition | None:
        if status.result in (JobResult.SUCCEEDED, JobResult.INTERRUPTED) or not (
            status.result or status.exit_code
        ):
            return None
        kind = Reason.TRANSIENT_EXIT if status.is_transient else Reason.EXIT
        text = f"The process exited with code {status.exit_code}." if status.exit_code else ""
        if status.rank is not None:
            text = f"Rank {status.rank} exited with code {status.exit_code}."
            return Condition(kind, text, status.last_lines, status.exit_code, status.rank)
        last_lines = (
            self.logs.tail(name, LAST_LINES_BYTES - len(status.unwritten.encode())) + status.unwritten
        )
        return Condition(kind, text, last_lines, status.exit_code)
