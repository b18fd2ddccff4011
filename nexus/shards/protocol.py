"""What the controllers need of a shard. A cluster and the local shard both provide it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from nexus.admission.capacity import ShardTerms
from nexus.kube.object_cache import ObjectCache
from nexus.placement import Node
from nexus.runs.jobs import JobState
from nexus.runs.records import AttemptId
from nexus.runs.stages import Propagation
from nexus.shards.logs import Logs
from nexus.templates.jobs.render import Manifest

TICK_SECONDS = 1
# Updates from a busy shard are acted on only this often, because a transaction costs far more than each Job
# in it.
GATHER_SECONDS = 0.2


class JobRefused(Exception):
    """The shard will never take this Job."""


class NameTaken(JobRefused):
    def __init__(self, name: str) -> None:
        super().__init__(f"A Job named {name} already exists, and this installation did not create it.")


class OutdatedJob(Exception):
    """The name is taken by a Job of ours, from an attempt that a restored database has forgotten."""

    def __init__(self, uid: str) -> None:
        super().__init__("a Job from before the database was restored is being removed")
        self.uid = uid


class ShardUnavailable(Exception):
    """The shard is unavailable. The call may work later, and may have taken effect."""


class WatchUpdate(Struct, frozen=True):
    jobs: Sequence[JobState] = ()
    is_listing: bool = False  # A listing holds every Job that has not been reported as ended.
    problem: str | None = None  # This says why the shard cannot be watched. A listing ends the outage.
    namespace: str | None = None  # An update is about one namespace. None is the installation's own.


class NodeReport(Struct, frozen=True):
    nodes: Sequence[Node] = ()
    is_whole: bool = False  # A report that is not whole has only the nodes that have changed.
    list_error: str | None = None  # This says why the nodes cannot be listed.


class AnyJob(Struct, frozen=True):
    """A run's Job, whichever installation made it."""

    name: str
    uid: str
    labels: Mapping[str, str]
    ended: bool


class Jobs(Protocol):
    """A shard's Jobs in one namespace. Any call may raise `ShardUnavailable`."""

    @property
    def object_cache(self) -> ObjectCache | None:
        """Return where the shard's copies of Secrets and other objects go, or None if it can use none."""

    @property
    def logs(self) -> Logs: ...

    def create(self, job: Manifest, folder: str | None) -> str:
        """Return the Job's UID, which is that of an earlier create if one got through."""

    def refusal(self) -> str | None:
        """Return why the shard would create no Job at all just now, although it answers."""

    def find(self, attempt: AttemptId) -> JobState | None:
        """Return an attempt's Job, asking the shard itself and not a cache."""

    def mark_finished(self, attempt: AttemptId, uid: str) -> bool:
        """Record on the Job that its run has finished, so that a failure of its process is not retried.

        The mark also outlasts a restore of the database. Return False if we lack the right to set it.
        """

    def interrupt(self, attempt: AttemptId, uid: str) -> None:
        """Send the Job's processes SIGTERM, and SIGKILL after their grace. None is started again.

        Once all have ended, the Job's result is INTERRUPTED, unless it had succeeded by itself.
        """

    def inventory(self) -> list[AnyJob]: ...

    def remove(self, name: str, uid: str, propagation: Propagation) -> bool:
        """Delete the Job with that UID and kill its processes. Call again until it returns True."""


class Shard(Jobs, Protocol):
    """A place where Jobs run. As `Jobs`, it stands for the installation's own namespace."""

    @property
    def terms(self) -> ShardTerms: ...

    @property
    def calls_per_second(self) -> float: ...

    @property
    def starts_at_once(self) -> bool:
        """Whether a Job's process is running by the time that `create` returns."""

    def within(self, namespace: str | None) -> Jobs:
        """Return the Jobs of a queue's own namespace, which the shard's watch covers from then on."""

    def watch(self) -> Iterator[WatchUpdate]:
        """Watch this installation's Jobs: yield a listing, then changes and further listings, until `close`.

        Only a Job's latest state is kept. An empty update comes after `TICK_SECONDS` without news.
        """

    def watch_nodes(self) -> Iterator[NodeReport]:
        """Yield a whole report of the nodes, then changes, until `close`.

        An empty report comes after `TICK_SECONDS` without news.
        """

    def close(self) -> None:
        """Stop using the shard. Its Jobs keep running."""
