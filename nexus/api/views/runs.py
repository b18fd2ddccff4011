"""A run as `/api/v1` shows it."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct

from nexus.access.rights import Caller
from nexus.api.services import Services
from nexus.runs.code import WhatRan, shipped_function
from nexus.runs.records import SWEEP_PREFIX, Attempt, Run, timestamp
from nexus.runs.stages import AttemptState, Stage, Status
from nexus.runs.text.causes import gist_of
from nexus.runtime.context import Context
from nexus.service.reading.links import payload_link, result_link
from nexus.service.reading.provenance import what_ran
from nexus.service.runs import details_of


class Accepted(Struct):
    id: str


class Failure(Struct):
    cause: str
    details: str | None
    kind: Annotated[
        str | None, Meta(description="The kind of failure. Null for a reported error, and for a cancel.")
    ]


class HistoryEntry(Struct):
    at: str
    stage: Stage
    message: str


class RunSummary(Struct, rename="camel"):
    id: str
    algorithm: str
    function: Annotated[str | None, Meta(description="The function, if the caller shipped one with the run.")]
    stage: Stage
    status: Annotated[Status, Meta(description="What it is doing now. A `RUNNING` run may be `waiting`.")]
    finished: bool
    reason: Annotated[str | None, Meta(description="Why an unfinished run is where it is.")]
    shard: str | None
    attempt: int | None
    tag: str | None
    queue: str
    priority: int
    dry_run: bool
    parent: str | None
    spawned_by: str | None
    submitted_by: Annotated[
        str | None, Meta(description="Who submitted the run, or null if nobody was authenticated.")
    ]
    received_at: str
    started_at: str | None
    finished_at: str | None
    error: Failure | None
    error_gist: Annotated[
        str | None, Meta(description="The error on one line. For an exit code, the last line of the output.")
    ]
    result_stored: Annotated[bool, Meta(description="Whether the server holds the result itself.")]
    result_uri: str | None
    sweep: str | None
    row: Annotated[int | None, Meta(description="The run's row in its sweep, counted from 1.")]
    retry_of: str | None
    retried_by: str | None
    not_before: str | None
    schedule: str | None
    scheduled_time: Annotated[str | None, Meta(description="The time of its tick, in its schedule's zone.")]
    memo_of: Annotated[str | None, Meta(description="The earlier run whose result this run reuses.")]
    held: Annotated[
        bool,
        Meta(
            description="Whether the run is held since a restore, until an operator releases or cancels it."
        ),
    ]


class AttemptSummary(Struct, rename="camel"):
    number: int
    shard: str
    job: Annotated[str, Meta(description="The name of its Job or, on a runner, of the runner's.")]
    runner: str | None
    state: AttemptState
    note: str | None
    launched_at: str | None
    started_at: str | None
    ended_at: str | None
    cpu_seconds: float | None
    peak_memory_bytes: int | None
    replicas: Annotated[int | None, Meta(description="The number of its members, if it is a gang.")]
    interruption: Annotated[
        str | None, Meta(description="Why it was asked to stop, so that the run is requeued.")
    ]
    preempted_for: Annotated[str | None, Meta(description="The run that was to get its room.")]


class RunDetail(RunSummary):
    parameters: Annotated[
        Raw, Meta(description="The parameters, or null if they are large. `payloadUri` always has them.")
    ]
    payload_uri: str
    history: list[HistoryEntry]
    attempts: list[AttemptSummary]
    after: list[str]
    after_sweeps: list[str]
    code: Annotated[WhatRan, Meta(description="What it runs, or has run.")]
    reported: Annotated[Raw, Meta(description="The latest value of each name in its reports.")]
    cpu_seconds: Annotated[float | None, Meta(description="Of its latest attempt, once that has ended.")]
    peak_memory_bytes: int | None
    may_change: Annotated[bool, Meta(description="Whether the caller may cancel or retry the run.")]


class RunPage(Struct, rename="camel"):
    items: list[RunSummary]
    next_cursor: str | None


def summaries_of(services: Services, found: Sequence[Run], reader: Caller) -> list[RunSummary]:
    reasons = zip(found, services.explainer.reasons(found, reader), strict=True)
    return [RunSummary(**_fields(services.context, run, reason)) for run, reason in reasons]


def detail_of(services: Services, run: Run, reader: Caller) -> RunDetail:
    context = services.context
    details = details_of(context, reader, run)
    upstreams = details.upstream_ids
    return RunDetail(
        **_fields(context, run, *services.explainer.reasons([run], reader)),
        parameters=Raw(details.payload.body or b"null"),
        payload_uri=payload_link(context, run),
        history=[HistoryEntry(timestamp(event.at), event.stage, event.message) for event in details.history],
        attempts=list(map(_attempt, details.attempts)),
        after=[each for each in upstreams if not each.startswith(SWEEP_PREFIX)],
        after_sweeps=[each.removeprefix(SWEEP_PREFIX) for each in upstreams if each.startswith(SWEEP_PREFIX)],
        code=what_ran(context, [run])[0],
        reported=Raw(run.reported or "{}"),
        cpu_seconds=run.attempt.cpu_seconds if run.attempt else None,
        peak_memory_bytes=run.attempt.peak_memory_bytes if run.attempt else None,
        may_change=details.may_change,
    )


def _attempt(attempt: Attempt) -> AttemptSummary:
    launched_at, started_at, ended_at = (
        timestamp(at) if at else None for at in (attempt.launched_at, attempt.started_at, attempt.ended_at)
    )
    return AttemptSummary(
        attempt.id.number,
        attempt.shard,
        attempt.runner_id or attempt.id.job_name,
        attempt.runner_id,
        attempt.state,
        attempt.note,
        launched_at,
        started_at,
        ended_at,
        attempt.cpu_seconds,
        attempt.peak_memory_bytes,
        attempt.replicas,
        attempt.interruption,
        attempt.preempted_for,
    )


def _fields(context: Context, run: Run, reason: str | None) -> dict[str, Any]:
    attempt = run.attempt
    return {
        "id": run.id,
        "algorithm": run.algorithm,
        "function": shipped_function(run.code),
        "stage": run.stage,
        "status": run.status,
        "finished": run.stage.is_final,
        "reason": reason,
        "shard": attempt.shard if attempt and not (run.lane or run.gated_lane) else None,
        "attempt": attempt and attempt.id.number,
        "tag": run.tag,
        "queue": run.queue,
        "priority": run.priority,
        "dry_run": run.dry_run,
        "parent": run.parent and run.parent.run_id,
        "spawned_by": run.spawned_by,
        "submitted_by": run.submitted_by,
        "received_at": timestamp(run.received_at),
        "started_at": attempt and attempt.started_at and timestamp(attempt.started_at),
        "finished_at": run.finished_at and timestamp(run.finished_at),
        "error": run.failure_cause and Failure(run.failure_cause, run.failure_details, run.failure_kind),
        "error_gist": gist_of(run.failure_cause, run.failure_details, run.failure_kind) or None,
        "result_stored": run.has_stored_result,
        "result_uri": result_link(context, run),
        "sweep": run.sweep_id,
        "row": run.sweep_row,
        "retry_of": run.retry_of,
        "retried_by": run.retried_by,
        "not_before": run.not_before and timestamp(run.not_before),
        "schedule": run.schedule,
        "scheduled_time": run.scheduled_time,
        "memo_of": run.memo_of,
        "held": run.restored_at is not None,
    }
