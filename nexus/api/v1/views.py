"""Renders a run for the v1 protocol. Its client fails on a null, so an unset field is empty or absent."""

from typing import Any

from msgspec import Struct

from nexus.access.rights import Caller
from nexus.api.requests import ParentRequest
from nexus.api.views.variables import configuration_for, spec_for
from nexus.runs.outcomes import as_v1
from nexus.runs.records import AttemptId, PlacementConstraints, Run, timestamp
from nexus.runs.stages import Stage
from nexus.runtime.context import Context
from nexus.service.reading.links import payload_link, result_link
from nexus.service.runs import owner_job_of
from nexus.templates.jobs.render import JobDetails, Manifest, render_job

NEVER = "0001-01-01T00:00:00Z"
DRY_RUN_JOB_UID = "dry-run"


class V1Accepted(Struct, rename="camel"):
    request_id: str


class V1Check(Struct):
    is_processed: bool


class V1Result(Struct, rename="camel", omit_defaults=True):
    request_id: str
    status: Stage
    result_uri: str
    run_error_message: str
    algorithm_name: str = ""  # This is set only when runs are read by tag.


class V1Checkpoint(Struct, omit_defaults=True):
    algorithm: str
    id: str
    lifecycle_stage: Stage
    payload_uri: str
    result_uri: str
    algorithm_failure_cause: str
    algorithm_failure_details: str
    received_by_host: str
    received_at: str
    sent_at: str
    last_modified: str
    applied_configuration: dict[str, Any]
    content_hash: str
    api_version: str
    configuration_overrides: dict[str, Any] | None = None
    tag: str | None = None
    job_uid: str | None = None
    parent: ParentRequest | None = None
    payload_valid_for: str | None = None


def result_of(context: Context, run: Run, *, named: bool = False) -> V1Result:
    stage, cause = as_v1(run)
    return V1Result(run.id, stage, result_link(context, run) or "", cause, run.algorithm if named else "")


def checkpoint_of(context: Context, run: Run, reader: Caller) -> V1Checkpoint:
    configuration, attempt = context.configuration(run.configuration_id), run.attempt
    stage, cause = as_v1(run)
    return V1Checkpoint(
        algorithm=run.algorithm,
        id=run.id,
        lifecycle_stage=stage,
        payload_uri=payload_link(context, run),
        result_uri=result_link(context, run) or "",
        algorithm_failure_cause=cause,
        algorithm_failure_details=run.failure_details or "",
        received_by_host=run.received_by_host,
        received_at=timestamp(run.received_at),
        sent_at=timestamp(attempt.launched_at) if attempt and attempt.launched_at else NEVER,
        last_modified=timestamp(run.modified_at),
        applied_configuration=spec_for(reader, run.algorithm, configuration.spec).as_manifest(),
        content_hash=run.content_hash,
        api_version=run.api_version or "",
        configuration_overrides=configuration.overrides,
        tag=run.tag,
        job_uid=DRY_RUN_JOB_UID if run.dry_run else attempt.job_uid if attempt else None,
        parent=ParentRequest(run.parent.algorithm, run.parent.run_id) if run.parent else None,
        payload_valid_for=run.payload_valid_for,
    )


def job_of(context: Context, run: Run, reader: Caller) -> Manifest:
    """Return the Job that the run has or would get, without its credentials."""
    configuration = configuration_for(reader, context.configuration(run.configuration_id))
    attempt = run.attempt.id if run.attempt else AttemptId(run.id, 1)
    shard = run.attempt.shard if run.attempt else next(iter(configuration.shards), "")
    constraints = run.attempt.constraints if run.attempt else PlacementConstraints()
    details = JobDetails(
        context.installation,
        attempt,
        shard,
        run.parent,
        owner_job_of(context, run, shard),
        run.retry_budget,
        constraints,
        code=run.code,
        queue=run.queue,
    )
    return render_job(configuration, details, context.credentials.access_for_display(run.algorithm, run.id))
