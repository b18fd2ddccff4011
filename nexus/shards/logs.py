"""How the output of a Job is read, on either kind of shard."""

from collections.abc import Iterator
from typing import Protocol

from msgspec import Struct

from nexus.runs.records import AttemptId
from nexus.runs.text.logs import notice


class Chunk(Struct, frozen=True):
    """The next part of a Job's output. It cuts neither a character nor a token in two."""

    output: bytes
    bookmark: str | None  # A new reader that is given this bookmark goes on after the chunk.
    skipped: int = 0  # This many bytes were skipped before the chunk.
    starts_line: bool = False
    is_gap: bool = False

    @classmethod
    def gap(cls, sentence: str, bookmark: str | None) -> "Chunk":
        return cls(notice(sentence).encode(), bookmark, starts_line=True, is_gap=True)


class LogRequest(Struct, frozen=True):
    follow: bool = False  # Wait for more output for as long as the process runs.
    last_bytes: int | None = None  # If more than about this much is unread, skip to the end.
    is_over: bool = False  # The Job will start no further process.
    is_removed: bool = False
    tries: int = 0  # The Job is known to have had at least this many pods or processes.


class LogReader(Protocol):
    """Reads one Job's output, over all its retries. One thread reads, and another may call the rest."""

    @property
    def is_complete(self) -> bool:
        """Return whether a read of a Job that is over has reached the very end."""

    @property
    def is_attached(self) -> bool:
        """Return whether the reader is following a running process.

        It then gets that process's output even if the Job is deleted.
        """

    def read(self, request: LogRequest) -> Iterator[Chunk]:
        """Yield what has been written since the last chunk. This may raise `ShardUnavailable`."""

    def interrupt(self) -> None:
        """End a read that is waiting for output."""

    def interrupt_if_stuck(self) -> None:
        """End a read that goes on waiting although its process is gone."""


class Logs(Protocol):
    @property
    def are_files(self) -> bool:
        """Return whether logs are files, which outlast their Job and are cheap to poll.

        A pod's log goes with the pod, and is followed.
        """

    def reader(
        self, attempt: AttemptId, uid: str, bookmark: str | None, replicas: int | None = None
    ) -> LogReader:
        """The output of a gang has each member's rank before each of its lines."""

    def leftovers(self) -> list[AttemptId]:
        """Return the attempts whose Job has been removed, and whose output the shard still has."""

    def discard(self, attempt: AttemptId) -> None:
        """Delete the shard's copy of an attempt's output."""
