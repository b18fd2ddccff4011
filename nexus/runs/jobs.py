"""A Job as its shard reports it, in terms that both kinds of shard share."""

from enum import StrEnum

from msgspec import Struct

from nexus.runs.accounting.usage import Span
from nexus.runs.records import AttemptId, Usage

KILLED = 137  # This is the exit code after any SIGKILL, including an out-of-memory kill.


class JobResult(StrEnum):
    SUCCEEDED = "succeeded"
    FATAL_EXIT = "fatal-exit"
    OUT_OF_RETRIES = "out-of-retries"
    OUT_OF_TIME = "out-of-time"
    # The algorithm was stopped: by `Shard.interrupt`, or by its cluster and then with exit code 0.
    INTERRUPTED = "interrupted"
    # The algorithm exited with code 0, and its pod went before we saw whether it was stopped.
    UNKNOWN = "unknown"
    # The remaining results are decided by the supervisor, and not by the shard.
    CANNOT_START = "cannot-start"  # A cluster would go on trying to start such a Job.
    NO_RESULT = "no-result"
    REPORT_LOST = "report-lost"


class Reason(StrEnum):
    """What went wrong with a Job. These names are stored, and served as an error's `kind`."""

    # A container ended.
    EXIT = "exit"
    FATAL_EXIT = "fatal-exit"
    TRANSIENT_EXIT = "transient-exit"
    OUT_OF_MEMORY = "out-of-memory"
    EVICTION = "eviction"

    # A container may or may not be running.
    NODE_LOST = "node-lost"
    # A container waits for room, or for its cluster to admit pods again.
    QUOTA = "quota"
    UNSCHEDULABLE = "unschedulable"
    ADMISSION_DOWN = "admission-down"

    # A container cannot start until something is put right.
    INVALID_IMAGE = "invalid-image"
    IMAGE_PULL = "image-pull"
    MISSING_SECRET = "missing-secret"
    MISSING_CONFIG_MAP = "missing-config-map"
    MISSING_SERVICE_ACCOUNT = "missing-service-account"
    MISSING_CLAIM = "missing-claim"
    BEYOND_QUOTA = "beyond-quota"
    POD_REFUSED = "pod-refused"
    CONTAINER_REFUSED = "container-refused"

    # These concern the Job as a whole.
    RETRIES_USED_UP = "retries-used-up"
    DEADLINE = "deadline"
    JOB_REFUSED = "job-refused"
    JOB_DELETED = "job-deleted"
    POD_DELETED = "pod-deleted"

    # These concern a run on a runner.
    IMPORT_ERROR = "import-error"
    RUNNER_LOST = "runner-lost"

    # These concern the run as a whole.
    MAX_WAIT = "max-wait"
    DEPENDENCY = "dependency"
    NO_RESULT = "no-result"
    REPORT_LOST = "report-lost"
    INTERNAL_ERROR = "internal-error"


CONTAINER_ENDS = frozenset(
    {Reason.EXIT, Reason.FATAL_EXIT, Reason.TRANSIENT_EXIT, Reason.OUT_OF_MEMORY, Reason.EVICTION}
)
LACK_OF_ROOM = frozenset({Reason.QUOTA, Reason.UNSCHEDULABLE, Reason.ADMISSION_DOWN})
# These reasons are specific to one shard, so another shard may well start the run.
SHARD_BLOCKERS = frozenset(
    {Reason.MISSING_CLAIM, Reason.BEYOND_QUOTA, Reason.MISSING_SERVICE_ACCOUNT, Reason.POD_REFUSED}
)
BLOCKERS = SHARD_BLOCKERS | frozenset(
    {
        Reason.INVALID_IMAGE,
        Reason.IMAGE_PULL,
        Reason.MISSING_SECRET,
        Reason.MISSING_CONFIG_MAP,
        Reason.CONTAINER_REFUSED,
    }
)


class Condition(Struct, frozen=True):
    kind: Reason
    text: str  # The text is in the shard's own words, as far as it has any.
    last_lines: str = ""  # These are the last lines of a container that has ended.
    exit_code: int | None = None
    rank: int | None = None  # In a gang, this is the member that it concerns.


class JobState(Struct, frozen=True):
    attempt: AttemptId
    uid: str
    started: bool = False  # A gang has started once all of its members have.
    result: JobResult | None = None
    # This can lag the result, because a pod past its deadline gets a grace period to stop.
    ended: bool = False
    gone: bool = False
    # This says why the Job has its result or, before that, what the Job is busy with.
    message: str | None = None
    condition: Condition | None = None  # This says how the newest container ended, or why it has not started.
    failures: int = 0  # Only failures that count against the retries are included.
    is_marked_finished: bool = False  # See `Shard.mark_finished`.
    assigned_at: str | None = None  # This comes from the Job's label. See `labels.is_outdated`.
    image_digest: str | None = None  # Only a cluster tells this, once a container has started.
    usage: Usage | None = None  # Only a local shard tells this, once the Job has ended.
    namespace: str | None = None  # None is the installation's own.
    spans: tuple[Span, ...] = ()  # These are of the pods or processes that the shard still knows of.

    @property
    def is_blocked(self) -> bool:
        return (
            not (self.result or self.gone) and self.condition is not None and self.condition.kind in BLOCKERS
        )
