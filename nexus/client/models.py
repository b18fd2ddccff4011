from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Protocol, TypedDict

import msgspec

from nexus.runs.code import WhatRan
from nexus.runs.files import FileKind
from nexus.runs.stages import Stage, Status


class HasId(Protocol):
    @property
    def id(self) -> str: ...


class RunOptions(TypedDict, total=False):
    tag: str
    queue: str
    priority: int
    # Inside an algorithm the default is the current run. None submits a run without a parent.
    parent: str | HasId | None
    after: str | HasId | Iterable[str | HasId]
    despite_failures: bool  # The sweeps in `after` need only have finished.
    not_before: datetime  # A time without a zone is local time.
    memoize: bool
    webhook: str
    notify: str | Iterable[str]  # The destinations that are told of the end of a run, or of a whole sweep.
    notify_on: str | Iterable[str]  # Of failure, success, missed and late. Default: all but success.
    late_after: float | timedelta  # A number is in seconds.
    custom_configuration: Mapping[str, Any]


class Failure(msgspec.Struct, frozen=True):
    cause: str
    details: str | None = None
    kind: str | None = None


class HistoryEntry(msgspec.Struct, frozen=True):
    at: str
    stage: Stage
    message: str


class RunInfo(msgspec.Struct, frozen=True, rename="camel"):
    """A run as it stood when it was read. Times are RFC 3339."""

    id: str
    algorithm: str
    stage: Stage
    status: Status
    finished: bool
    reason: str | None
    shard: str | None
    tag: str | None
    queue: str
    parent: str | None
    received_at: str
    finished_at: str | None
    submitted_by: str | None
    error: Failure | None
    result_stored: bool
    result_uri: str | None
    function: str | None = None  # Only a run with a shipped function has this.
    sweep: str | None = None
    row: int | None = None
    retry_of: str | None = None
    retried_by: str | None = None
    held: bool = False
    schedule: str | None = None
    scheduled_time: str | None = None
    memo_of: str | None = None  # This is the earlier run whose result this run reuses.
    history: list[HistoryEntry] = []
    code: WhatRan = WhatRan()
    reported: dict[str, Any] = {}  # This has the latest value of each name in the run's reports.
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None


class FileInfo(msgspec.Struct, frozen=True):
    kind: FileKind
    name: str
    sha256: str
    size: int


class Report(msgspec.Struct):
    number: int
    values: dict[str, Any]


class ReportPage(msgspec.Struct):
    items: list[Report]
    finished: bool


class Outcome(msgspec.Struct, frozen=True, rename="camel", gc=False):
    """How a run has ended, with its result if that is small."""

    id: str
    stage: Stage
    result_stored: bool = False
    result: str | None = None
    content_type: str = "application/json"
    result_uri: str | None = None


class RunnerInfo(msgspec.Struct, frozen=True, rename="camel"):
    id: str
    state: str
    shard: str | None
    holding: int
    runs_done: int
    created_at: str
    reason: str | None


class PoolInfo(msgspec.Struct, frozen=True, rename="camel"):
    """A pool of warm runners, as it stood when it was read."""

    id: str
    algorithm: str
    queue: str
    submitted_by: str | None
    depth: int
    min: int
    max: int
    waiting: int
    problem: str | None
    runners: list[RunnerInfo]


class RowIds(msgspec.Struct, rename="camel"):
    ids: list[str]
    next_cursor: str | None


class SweepInfo(msgspec.Struct, frozen=True, rename="camel"):
    id: str
    algorithm: str
    name: str | None
    created_at: str
    max_parallel: int | None
    rows: int
    submitted: int
    finished: int
    stages: dict[Stage, int]
    reused: int = 0


class Handled(msgspec.Struct, rename="camel"):
    """What an action on many runs, such as cancelling, did to each of them, by the run's id."""

    done: dict[str, str] = {}
    refused: dict[str, str] = {}
    next_cursor: str | None = None
