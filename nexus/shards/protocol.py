from collections.abc import Iterator, Sequence
from typing import Protocol

from msgspec import Struct

from nexus.admission.capacity import ShardTerms
from nexus.runs.jobs import JobState
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.templates.job import Manifest


class JobRefused(Exception):
    """The shard will never take this Job."""


class NameTaken(JobRefused):
    def __init__(self, name: str) -> None:
        super().__init__(f"A Job named {name} already exists, and this installation did not create it.")


class ShardUnavailable(Exception):
    """The call may work later, and may have taken effect."""


class Sighting(Struct, frozen=True):
    jobs: Sequence[JobState] = ()
    is_listing: bool = False  # Then it holds every Job that has not been reported as ended.
    problem: str | None = None  # Why the shard cannot be watched. A listing ends the outage.


class Shard(Protocol):
    """Sees only this installation's Jobs. Any call but `watch` may raise `ShardUnavailable`."""

    @property
    def terms(self) -> ShardTerms: ...

    def create(self, job: Manifest, folder: str | None) -> str:
        """Return the Job's UID, which is that of an earlier create if one got through."""

    def find(self, attempt: AttemptId) -> JobState | None:
        """Ask the shard itself, not a cache."""

    def remove(self, attempt: AttemptId, uid: str, propagation: Propagation) -> bool:
        """Delete the Job with that UID and kill its processes. Call again until it returns True."""

    def watch(self) -> Iterator[Sighting]:
        """A listing, then changes and further listings, until `close`. Only the latest state is kept."""

    def close(self) -> None:
        """Jobs keep running."""
