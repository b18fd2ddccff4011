"""When a run should leave the shard that it was given, and how many retries and seconds it keeps."""

import math

from msgspec import Struct

from nexus.admission.capacity import ShardLoad
from nexus.runs.jobs import LACK_OF_ROOM, SHARD_BLOCKERS, Reason
from nexus.runs.records import AttemptId, RetryBudget
from nexus.runs.stages import AttemptState
from nexus.templates.configuration import Configuration
from nexus.templates.jobs.render import full_retry_budget
from nexus.templates.models import TemplateSpec

# A shard without a worker is usually passing from one worker to another, which may take this long.
HANDOVER_SECONDS = 20
MAX_DOUBLINGS = 10
# A gang whose pods all have nodes may take this many times `move_after` to start, since images can be large.
GANG_PULL_FACTOR = 10
MAX_GANG_PAUSE_SECONDS = 900


class Placed(Struct, frozen=True):
    """A live attempt."""

    id: AttemptId
    state: AttemptState
    retry_budget: RetryBudget | None
    run_seq: int
    shard: str
    queue: str
    depth: int
    configuration_id: str
    parent_shard: str | None
    has_note: bool
    reason_code: str | None
    assigned_at: float | None
    launched_at: float | None
    started_at: float | None  # Also set if it asked for its payload before its shard reported the start.
    failures: int
    may_move: bool  # False once its run has finished or its Job has a result.
    condition_since: float | None = None
    replicas: int | None = None

    @property
    def is_starting_gang(self) -> bool:
        return bool(self.replicas) and self.state is AttemptState.PENDING

    @property
    def is_stuck(self) -> bool:
        """Whether, when last seen, it could not be created, or its newest pod had no room."""
        if self.started_at is not None and self.state is not AttemptState.STARTED:
            return False  # It has asked for its payload, so its shard's last report is out of date.
        return self.has_note if self.state is AttemptState.ASSIGNED else self.reason_code in LACK_OF_ROOM

    @property
    def is_blocked(self) -> bool:
        """Whether its shard will not start it. Unless it moves, it fails when the start grace ends."""
        return self.started_at is None and self.reason_code in SHARD_BLOCKERS


class MoveReason(Struct, frozen=True):
    text: str
    is_urgent: bool = False  # If so, the run returns to its queue when no other shard has room.
    pause: float = 0  # In that case, the run first stays out of its queue for so many seconds.


class Timing(Struct, frozen=True):
    now: float
    began_at: float  # When this dispatcher started. Earlier time does not count as an outage.
    move_after: float


def reason_to_move(
    attempt: Placed, shard: ShardLoad, configuration: Configuration, timing: Timing, *, is_watched: bool
) -> MoveReason | None:
    """Why the attempt should leave its shard now, or None if it should stay.

    `is_watched` is false if the shard's only problem is that no worker has heard from it.
    """
    if not attempt.may_move:
        return None
    name, dispatch = attempt.shard, configuration.spec.dispatch
    if shard.problem:
        lost_for = timing.now - max(shard.since or 0, timing.began_at)
        # An attempt in any other state may have started since the shard last answered.
        is_idle = attempt.started_at is None and (attempt.state is AttemptState.ASSIGNED or attempt.is_stuck)
        if is_idle and (is_watched or lost_for >= HANDOVER_SECONDS):
            return MoveReason(f"shard {name} is unreachable, and it had not started there")
        if dispatch.on_lost_shard == "relaunch" and lost_for >= dispatch.lost_shard_grace_seconds:
            return MoveReason(f"shard {name} has been unreachable for {lost_for:.0f} s")
        return None
    if shard.cordon and shard.cordon.is_draining and attempt.started_at is None:
        return MoveReason(f"shard {name} is being drained", is_urgent=True)
    if attempt.reason_code == Reason.NODE_LOST:
        lost_for = timing.now - max(attempt.condition_since or 0, timing.began_at)
        if attempt.started_at is None:
            return MoveReason(
                f"its node on shard {name} does not answer, and it had not started", is_urgent=True
            )
        if dispatch.on_lost_shard == "relaunch" and lost_for >= dispatch.lost_shard_grace_seconds:
            return MoveReason(
                f"its node on shard {name} has not answered for {lost_for:.0f} s", is_urgent=True
            )
        return None
    if attempt.is_blocked:
        return MoveReason(f"it cannot start on shard {name} ({attempt.reason_code})")
    waited = timing.now - (attempt.assigned_at or timing.began_at)
    # The wait doubles with each attempt, or a run that fits nowhere would keep moving at a steady pace.
    patience = timing.move_after * 2 ** min(attempt.id.number - 1, MAX_DOUBLINGS)
    if attempt.is_starting_gang:
        if waited < timing.move_after * (1 if attempt.reason_code in LACK_OF_ROOM else GANG_PULL_FACTOR):
            return None
        # What kept it from starting may be unknown to placement, which would send it straight back.
        pause = min(patience, MAX_GANG_PAUSE_SECONDS)
        text = f"its {attempt.replicas} members were not all running on shard {name} after {waited:.0f} s"
        return MoveReason(text, is_urgent=True, pause=pause)
    if not attempt.is_stuck or waited < patience:
        return None
    if attempt.started_at is None:
        return MoveReason(f"it could not start on shard {name} for {waited:.0f} s")
    # A run with a volume claim stays with its data, unless it is pinned or may fall back from its tier.
    if dispatch.exclusive_cpus or dispatch.fallback or not configuration.volume_claims:
        return MoveReason(f"its pod on shard {name} ended, and the next has no room", is_urgent=True)
    return None


def retry_budget_after(
    attempt: Placed, shard: ShardLoad, spec: TemplateSpec, now: float
) -> RetryBudget | None:
    """The retries and seconds left for the next attempt. Time on a lost shard or node is not deducted."""
    if attempt.started_at is None or attempt.is_starting_gang:
        return attempt.retry_budget
    had = attempt.retry_budget or full_retry_budget(spec)
    began_at = attempt.launched_at or attempt.started_at
    last_seen_at = attempt.condition_since if attempt.reason_code == Reason.NODE_LOST else now
    spent = max(0, ((shard.since if shard.problem else last_seen_at) or began_at) - began_at)
    return RetryBudget(
        max(0, had.retries - attempt.failures), had.seconds and max(1, math.ceil(had.seconds - spent))
    )
