"""A Job as its shard reports it, in terms that both kinds of shard share."""

from enum import StrEnum

from msgspec import Struct

from nexus.runs.records import AttemptId


class Verdict(StrEnum):
    SUCCEEDED = "succeeded"
    FATAL_EXIT = "fatal-exit"
    OUT_OF_RETRIES = "out-of-retries"
    OUT_OF_TIME = "out-of-time"


class JobState(Struct, frozen=True):
    attempt: AttemptId
    uid: str
    started: bool = False
    verdict: Verdict | None = None
    ended: bool = False  # Can lag the verdict: a pod past its deadline gets a grace period to stop.
    gone: bool = False
    message: str | None = None  # Why it has the verdict or, before that, what it is waiting for.
